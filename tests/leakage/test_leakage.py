import numpy as np
import pytest

from secure_fl.leakage import measure as measure_module
from secure_fl.leakage.measure import NotMeasurable, measure_leakage
from secure_fl.leakage.membership import read_leakage
from secure_fl.privacy import randomness, spending
from secure_fl.training.leakage_inputs import INPUTS_FILE, keep_for_leakage
from secure_fl.training.learner import Learner
from secure_fl.training.peers_view import FOLDER
from secure_fl.update import Source, Update
from tests.privacy.sites import privacy_of, site_data, study

OVERFIT = {"steps": 60, "batch_size": 16, "learning_rate": 0.02, "augmentation": {"views": 1}}


def without_dp(**settings):
    return study(rounds=1, training=OVERFIT, **settings).model_copy(update={"dp": None})


def keep(folder, config, data, seen=True):
    privacy = privacy_of(config, data, folder / "ledger")
    learner = Learner(config, config.sites[0], data, privacy=privacy, self_check=False)
    learner.train(1)
    idle = Source(0, 2, Update(np.zeros_like(learner.weights()), np.zeros(0)))
    learner.keep_peers_view(folder, 1, [idle] if seen else [])
    learner.write_records(folder)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    monkeypatch.setattr(measure_module, "_REFERENCE_STEPS", 3)

    def run(config, data):
        monkeypatch.setattr(measure_module, "load_site", lambda *_: data)
        return measure_leakage(config, "a", tmp_path, split_folder=None)

    return run


def test_an_overfitted_run_without_dp_is_flagged(tmp_path, measure):
    config = without_dp()
    data = site_data(config, [1, 2] * 8, val=4, test=20)
    keep(tmp_path, config, data)
    result = measure(config, data)
    assert result.own.verdict == result.peers_saw.verdict == "leakage_found"
    assert result.rounds == 1
    assert result.own.auc.low > 0.75
    assert result.control.verdict != "leakage_found"
    assert (result.members, result.non_members, result.reference_patients) == (16, 20, 4)
    assert read_leakage(tmp_path) == result
    for step in (tmp_path / FOLDER).glob("step-*"):
        step.write_bytes(step.read_bytes()[:-1] + b"?")
    assert measure(config, data) == result.model_copy(update={"peers_saw": None, "rounds": None})


@pytest.mark.parametrize("noise", [True, False])
def test_under_dp_it_is_the_noise_that_stops_the_attack(tmp_path, measure, monkeypatch, noise):
    # Seeded, since the attack wrongly finds leakage in one run of a hundred.
    monkeypatch.setattr(randomness, "urandom", np.random.default_rng(0).bytes)
    if not noise:
        monkeypatch.setattr(spending, "add_noise", lambda values, _: values.astype(np.float32))
    dp = {"epsilon": 0.5, "steps": 60, "sample_rate": 1, "learning_rate": 0.02}
    config = study(dp, rounds=1, training=OVERFIT)
    data = site_data(config, [1, 2] * 8, val=4, test=20)
    keep(tmp_path, config, data)
    ledger = (tmp_path / "ledger" / "ledger.json").read_bytes()
    result = measure(config, data)
    assert [each.verdict == "leakage_found" for each in (result.own, result.peers_saw)] == [
        not noise
    ] * 2
    assert (tmp_path / "ledger" / "ledger.json").read_bytes() == ledger


def test_the_rounds_are_attacked_at_the_runs_weights_whatever_the_reference_learns(
    tmp_path, measure, monkeypatch
):
    config = study(rounds=1, training={"steps": 1, "learning_rate": 0.1})
    config = config.model_copy(update={"dp": None})
    data = site_data(config, [1] * 12, val=4, test=12)
    keep(tmp_path, config, data)
    first = measure(config, data)
    monkeypatch.setattr(measure_module, "_REFERENCE_STEPS", 1)
    second = measure(config, data)
    assert first.control != second.control
    assert first.peers_saw == second.peers_saw


def test_a_site_without_test_or_validation_patients_cannot_tell(tmp_path, measure):
    config = without_dp()
    data = site_data(config, [1] * 3, val=0, test=0)
    keep(tmp_path, config, data, seen=False)
    result = measure(config, data)
    assert (result.own.verdict, result.peers_saw) == ("too_few_patients", None)


def test_changed_patients_or_lost_weights_are_not_measured(tmp_path, measure):
    config = without_dp()
    data = site_data(config, [1] * 3)
    with pytest.raises(NotMeasurable, match="has not finished"):
        measure(config, data)
    keep_for_leakage(tmp_path, {}, data)
    with pytest.raises(NotMeasurable, match="no longer those of the run"):
        measure(config, site_data(config, [1] * 4))
    with pytest.raises(NotMeasurable, match="do not fit"):
        measure(config, data)
    (tmp_path / INPUTS_FILE).write_bytes(b"cut")
    with pytest.raises(NotMeasurable, match="damaged"):
        measure(config, data)
    assert read_leakage(tmp_path) is None
