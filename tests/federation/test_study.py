import gc
import json
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from secure_fl.config.load import load_config
from secure_fl.crypto.identity import PublicKey
from secure_fl.errors import ConfigError, InputError
from secure_fl.federation.progress import RoundFinished
from secure_fl.federation.transport import AGGREGATOR
from secure_fl.gate.record import read_run_record
from secure_fl.simulation.in_process import InProcess
from secure_fl.simulation.simulate import simulate
from secure_fl.storage.journal import read_journal
from secure_fl.storage.lock import lock_folder
from secure_fl.storage.metrics import read_metrics
from secure_fl.storage.summary import read_summary
from tests.federation.harness import QuickLearner, Rig, entries, host, states
from tests.studies import TINY_UNET, tiny_study


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, simulate(tiny_study(tensorboard=True), out)


def test_every_site_ends_with_a_model_and_a_line_in_the_summary(finished):
    out, summary = finished
    stored = json.loads((out / "summary.json").read_text())
    assert stored["rounds_completed"] == 2
    assert list(stored["sites"]) == ["site-a", "site-b", "site-c"]
    for name, site in stored["sites"].items():
        assert 0 <= site["dice"] <= 1
        assert site["epsilon"] is None
        assert site["shared_parameters"] > 0
        assert (out / "sites" / name / "model" / "weights.safetensors").exists()
    assert read_summary(out) == summary


def test_bytes_sent_is_the_sum_of_the_journal(finished):
    out, summary = finished
    for name, site in summary.sites.items():
        for event, total in (("sent", site.bytes_sent), ("received", site.bytes_received)):
            assert total == sum(each["size"] for each in entries(out / "sites" / name, event))


def test_what_sites_sent_is_what_the_aggregator_received(finished):
    out, summary = finished

    def hashes(folder, event):
        control = ("request", "reply")
        return Counter(e["sha256"] for e in entries(folder, event) if e["type"] not in control)

    sent = sum((hashes(out / "sites" / name, "sent") for name in summary.sites), Counter())
    assert sent == hashes(out / "aggregator", "received")
    for name in summary.sites:
        assert hashes(out / "sites" / name, "received") == hashes(out / "aggregator", "sent")


def test_each_decision_is_kept_at_the_site_with_its_reason(finished):
    folder = finished[0] / "sites" / "site-a"
    rounds = read_metrics(folder)
    assert [each.round for each in rounds] == [1, 2]
    assert all(each.decisions[0].reason and each.loss > 0 for each in rounds)
    recorded = [
        each["accepted"]["site-a"] for each in entries(finished[0] / "aggregator", "decisions")
    ]
    assert recorded == [{"0": each.decisions[0].accepted} for each in rounds]


def test_tensorboard_can_read_a_sites_metrics(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(finished[0] / "sites" / "site-a" / "tensorboard")).Reload()
    assert [event.step for event in board.Tensors("loss")] == [1, 2]


def test_a_folder_that_holds_a_run_is_never_overwritten(finished):
    out, summary = finished
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="already holds a run"):
        simulate(tiny_study(), out)
    assert simulate(tiny_study(), out, resume=True) == summary
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before


def test_a_users_own_files_are_never_overwritten(tmp_path):
    (tmp_path / "sites").mkdir()
    with pytest.raises(InputError, match="already holds sites"):
        simulate(tiny_study(), tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be used as a folder"):
        simulate(tiny_study(), tmp_path / "file")


def test_two_runs_cannot_share_a_folder(tmp_path):
    with lock_folder(tmp_path), pytest.raises(InputError, match="another run is using"):
        simulate(tiny_study(), tmp_path)


def test_resume_without_a_run_starts_nothing(tmp_path):
    with pytest.raises(InputError, match="no run to resume"):
        simulate(tiny_study(), tmp_path / "typo", resume=True)
    assert not (tmp_path / "typo").exists()


def test_missing_data_is_named_by_its_key(tmp_path):
    with pytest.raises(ConfigError, match=r"sites\[1\]\.data: .*nowhere does not exist"):
        simulate(tiny_study(at={1: {"data": str(tmp_path / "nowhere")}}), tmp_path / "out")


def test_a_start_that_failed_does_not_use_up_the_folder(tmp_path):
    rig = Rig(tmp_path)
    with pytest.raises(ConfigError, match=r"site site-a: dp\.delta"):
        rig.simulate(tiny_study(dp={"epsilon": 8, "delta": 0.5}))
    assert rig.simulate(tiny_study(rounds=1)).rounds_completed == 1


def test_a_missing_device_is_an_error_and_never_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(ConfigError, match="site site-b has no `cuda` device"):
        Rig(tmp_path).simulate(tiny_study(at={1: {"resources": {"device": "cuda"}}}))


def test_encrypted_averaging_gives_every_site_the_mean(tmp_path):
    uploads, learners = [], []

    class Watched(QuickLearner):
        def train(self, round_):
            learners.append(self)
            trained = super().train(round_)
            uploads.append(trained.update.weights.copy())
            return trained

    config = tiny_study(7, rounds=1, merge="average", screening="none")
    Rig(tmp_path, learners=Watched).simulate(config)
    assert np.abs(uploads[0] - uploads[1]).max() > 1e-3
    for learner in learners:
        np.testing.assert_allclose(learner.weights(), np.mean(uploads, axis=0), atol=5e-5)


def test_a_study_file_gives_the_same_result_with_and_without_a_version(tmp_path):
    sites = [{"name": f"site-{i}", "data": f"phantom:{i}:8"} for i in (1, 2, 3)]
    study = {"classes": ["background", "organ"], "image_size": [16, 16], "channels": 1}
    study |= {"model": TINY_UNET, "training": {"steps": 2}, "rounds": 1, "sites": sites}
    results = []
    for name, version in (("without", {}), ("with", {"version": 2})):
        (path := tmp_path / f"{name}.yaml").write_text(json.dumps(version | study))
        config = load_config(path)
        results.append((config.digest(), states(Rig(tmp_path / name).simulate(config))))
    assert results[0] == results[1]


def test_sites_that_train_alone_upload_nothing(tmp_path):
    rig = Rig(tmp_path)
    summary = rig.simulate(tiny_study(merge="none"))
    assert not rig.masked_messages()
    assert len(set(states(summary).values())) == 3


@pytest.mark.parametrize("sites", [1, 2])
def test_the_smallest_studies_run(tmp_path, sites):
    config = tiny_study(sites, cohort_size=1, allow_peer_visibility=True, rounds=1)
    assert len(Rig(tmp_path).simulate(config).sites) == sites
    (only,) = read_metrics(tmp_path / "sites" / "site-a")
    assert [verdict.cohort for verdict in only.decisions] == list(range(1, sites))


def test_all_sites_adopt_one_mask_and_local_units_leave_the_upload(tmp_path):
    config = tiny_study(merge="fca_binary", fca={"warmup_rounds": 1, "specificity": 0})
    rig = Rig(tmp_path)
    summary = rig.simulate(config)
    adopted = [entries(rig.site(name), "mask_adopted") for name in config.site_names]
    assert adopted[0] == adopted[1] == adopted[2]
    (mask,), (opened,) = adopted[0], entries(rig.site("site-a"), "opened")
    assert mask["local_units"] > 0
    assert summary.sites["site-a"].shared_parameters == mask["shared_parameters"]
    assert mask["shared_parameters"] < opened["shared_parameters"]
    assert rig.skipped == {1: (), 2: ()}


def test_local_units_are_not_adopted_while_one_site_lacks_the_votes_result(tmp_path):
    def withhold(exchange):
        if exchange.at("merge", party="site-a", slot=1):
            exchange.request["cohorts"], exchange.parcels = [], []

    config, rig = tiny_study(merge="fca_binary", fca={"warmup_rounds": 1}), Rig(tmp_path, withhold)
    rig.simulate(config)
    assert read_run_record(rig.site("site-b")).state.outcome
    assert not any(entries(rig.site(name), "mask_adopted") for name in config.site_names)
    assert rig.skipped == {1: (), 2: ()}


def test_uploads_are_added_as_they_arrive(tmp_path):
    rig = Rig(tmp_path)
    rig.simulate(tiny_study(rounds=1))
    steps = [
        each.request["step"] for each in rig.exchanges if each.at("contribute") or each.at("add")
    ]
    assert steps == ["contribute", "add"] * 3


def test_memory_is_flat_over_rounds(tmp_path, monkeypatch):
    # What `tests.remembered` keeps of signatures grows with the rounds.
    monkeypatch.setattr(PublicKey, "verify", PublicKey.verify.__wrapped__)
    held = {}

    def measure(event):
        if isinstance(event, RoundFinished) and event.round == 2:
            tracemalloc.start()
        if isinstance(event, RoundFinished) and event.round in (4, 12):
            gc.collect()
            # It keeps up to 4,096 attribute names that libraries made afresh for each lookup.
            sys._clear_type_cache()
            held[event.round] = tracemalloc.get_traced_memory()[0]

    def engine():
        return InProcess(host(tmp_path))

    try:
        simulate(tiny_study(rounds=12), tmp_path, listener=measure, engine=engine)
    finally:
        tracemalloc.stop()
    # Keeping even one site's upload of each round would take 31 kB a round.
    assert held[12] - held[4] < 8 * 10_000
    assert len(list((tmp_path / "sites" / "site-a" / "checkpoints").iterdir())) == 1


def test_the_aggregator_and_the_driver_load_neither_torch_nor_data_nor_decryption(tmp_path):
    rig = Rig(tmp_path / "run")
    rig.simulate(tiny_study(rounds=1))
    calls = [
        [
            json.dumps(each.request),
            [[message.hex() for message in parcel] for parcel in each.parcels],
        ]
        for each in rig.exchanges
        if each.party == AGGREGATOR
    ]
    script = f"""
import json, pathlib, sys
import secure_fl.simulation.simulate
from secure_fl.simulation.hosts import simulated_host
host = simulated_host(pathlib.Path({str(tmp_path)!r}))
for request, parcels in json.load(sys.stdin):
    parcels = [tuple(map(bytes.fromhex, parcel)) for parcel in parcels]
    host.call({AGGREGATOR!r}, request.encode(), parcels)
print(*sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(calls), capture_output=True, text=True
    )
    events = {entry.event: entry.fields for entry in read_journal(tmp_path / "aggregator")}
    assert events["sums"]["summed"] == [0], done.stderr
    barred = {
        "torch",
        "ray",
        "secure_fl.data",
        "secure_fl.training",
        "secure_fl.crypto.secret_key",
    }
    assert not barred & set(done.stdout.split())
