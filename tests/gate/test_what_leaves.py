"""Everything that the aggregator and the driver receive is recorded, and searched."""

import json
import logging
import os
import sys
import warnings

import pytest

from secure_fl.crypto.secret_key import SecretKey
from secure_fl.errors import DataError, RunError
from secure_fl.federation.transport import AGGREGATOR
from secure_fl.protocol.wire import describe
from secure_fl.simulation.in_process import InProcess
from secure_fl.simulation.simulate import simulate
from secure_fl.storage.home import site_home
from secure_fl.training.learner import Learner
from tests.federation.harness import (
    QuickLearner,
    Rig,
    entries,
    host,
    make_homes,
    run_folder,
    write_images,
)
from tests.studies import tiny_study

NAME = "Erika-Mustermann"
BINARY = {"merge": "fca_binary", "fca": {"warmup_rounds": 1}, "screening": "none"}


def named_study(folder, patients=8, **settings):
    names = [f"{NAME}-{number}" for number in range(patients)]
    at = {i: {"data": write_images(folder / f"scans-{i}", names)} for i in range(3)}
    return tiny_study(at=at, **settings)


def received(rig):
    """Every reply goes to the driver, and every parcel of a site to the aggregator."""
    replies = [each.reply for each in rig.exchanges]
    requests = [json.dumps(each.request).encode() for each in rig.exchanges]
    parcels = [message for each in rig.exchanges for message in each.parcel]
    stored = [path.read_bytes() for path in (rig.out / "aggregator").glob("journal*")]
    return b"\n".join([*replies, *requests, *parcels, *stored])


def site_replies(rig):
    return [json.loads(each.reply) for each in rig.exchanges if each.party != AGGREGATOR]


def test_no_weight_key_metric_path_or_patient_leaves_in_the_clear(tmp_path, monkeypatch):
    secrets, serialise = [], SecretKey.to_bytes

    def watched_key(key):
        secrets.append(serialise(key))
        return secrets[-1]

    class Watched(Learner):
        def train(self, round_):
            trained = super().train(round_)
            secrets.append(trained.update.weights[trained.update.weights != 0].tobytes())
            secrets.append(next(iter(self.network.shared().values())).detach().numpy().tobytes())
            return trained

    monkeypatch.setattr(SecretKey, "to_bytes", watched_key)
    config = named_study(tmp_path, **BINARY)
    make_homes(config)
    rig = Rig(tmp_path / "out", learners=Watched)
    summary = rig.run(config)
    seen = received(rig)

    assert (run_folder("site-a") / "model").is_dir()
    assert len(secrets) > 12
    for secret in secrets:
        middle = len(secret) // 2
        assert secret[middle : middle + 16] not in seen
    for name in config.site_names:
        assert (site_home(name) / "identity.key").read_bytes().splitlines()[1] not in seen
    for text in (NAME, str(tmp_path), "manifest", ".png", "dice", "validation_score"):
        assert text.encode() not in seen
    kinds = {describe(m).kind for e in rig.exchanges if e.party != AGGREGATOR for m in e.parcel}
    assert kinds == {"hello", "keys", "confirm", "position", "upload", "decision"}
    assert {key for reply in site_replies(rig) for key in reply} == {
        *("version", "code", "round", "roster", "device", "shared_parameters"),
        *("bytes_sent", "bytes_received", "position", "ending"),
    }
    assert all(not site.metrics and site.epsilon is None for site in summary.sites.values())
    assert NAME.encode() not in (run_folder("site-a") / "journal.jsonl").read_bytes()


def test_what_sites_say_does_not_depend_on_how_many_patients_they_have(tmp_path, monkeypatch):
    def observe(patients):
        monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / f"homes-{patients}"))
        config = tiny_study(patients=patients, rounds=1, dp={"epsilon": 4, "steps": 1})
        make_homes(config)
        rig = Rig(tmp_path / f"out-{patients}")
        rig.run(config)
        # Keys are drawn afresh, and the size of a serialised one varies.
        drawn = ("roster", "bytes_sent", "bytes_received", "ending")
        said = [{k: v for k, v in reply.items() if k not in drawn} for reply in site_replies(rig)]
        for reply in said:
            reply.get("position", {}).pop("receipt", None)
        return said, [message.size for message in rig.masked_messages()]

    assert observe(8) == observe(21)


def test_shared_metrics_are_in_the_journal(tmp_path):
    rig = Rig(tmp_path)
    rig.simulate(tiny_study(rounds=1))
    shared = [reply["metrics"] for reply in site_replies(rig) if "metrics" in reply]
    journal = (rig.site("site-a") / "journal.jsonl").read_text()
    assert journal.count('"metrics_shared"') == len(shared) / 3 == 2
    assert repr(shared[0]["loss"]) in journal


def test_the_driver_cannot_make_a_sites_journal_name_another_recipient(make):
    driver = make()
    driver.start("abc")
    driver.train("abc")
    (upload,) = (each for each in entries(driver.folder("a"), "sent") if each["type"] == "upload")
    assert upload["to"] == [AGGREGATOR]
    request = json.dumps({"version": 1, "step": "contribute", "to": ["site-c"]}).encode()
    assert driver.host.call("site-a", request, [driver.positions("abc")])[1] == ()


def test_a_corrupt_file_is_named_at_the_site_and_nowhere_else(tmp_path, capfd):
    config, rig = named_study(tmp_path), Rig(tmp_path / "out")
    (tmp_path / "scans-1" / f"{NAME}-3.png").write_bytes(b"not a picture")
    with pytest.raises(DataError, match="site site-b cannot use its `data`") as refusal:
        rig.simulate(config)
    log = rig.site("site-b") / "site.log"
    assert str(log) in str(refusal.value)
    assert f"{NAME}-3.png" in log.read_text()
    assert log.stat().st_mode & 0o077 == 0
    assert NAME not in f"{refusal.value} {rig.events} {capfd.readouterr()}"
    assert NAME.encode() not in received(rig)
    outside = [p for p in rig.out.rglob("*") if p.is_file() and "sites" not in p.parts]
    assert not [path for path in outside if NAME.encode() in path.read_bytes()]


def test_what_a_site_prints_logs_or_raises_stays_in_its_log(tmp_path, capfd):
    logger, handler = logging.getLogger("a.library"), logging.StreamHandler(sys.stderr)

    class Chatty(QuickLearner):
        def train(self, round_):
            print("printed", NAME)
            print(warnings.formatwarning(f"warned {NAME}", UserWarning, "", 0), file=sys.stderr)
            logger.warning("logged %s", NAME)
            raise ValueError(f"raised {NAME}")

    rig = Rig(tmp_path, learners=Chatty)
    logger.addHandler(handler)
    try:
        with pytest.raises(RunError, match="site-a met an unexpected error") as failure:
            rig.simulate(tiny_study())
    finally:
        logger.removeHandler(handler)
    log = (rig.site("site-a") / "site.log").read_text()
    assert all(f"{verb} {NAME}" in log for verb in ("printed", "warned", "logged", "raised"))
    assert NAME not in f"{failure.value} {rig.events} {capfd.readouterr()}"
    assert NAME.encode() not in received(rig)
    assert handler.stream is sys.stderr


def test_in_a_worker_what_native_code_writes_stays_in_the_log_too(tmp_path, capfd):
    def learners(*_, **__):
        os.write(2, NAME.encode())
        raise ValueError

    chatty = host(tmp_path, True, learners, own_process=True)
    with pytest.raises(RunError):
        simulate(tiny_study(), tmp_path, engine=lambda: InProcess(chatty))
    os.write(2, b"afterwards")
    assert capfd.readouterr().err == "afterwards"
    assert NAME in (tmp_path / "sites" / "site-a" / "site.log").read_text()
