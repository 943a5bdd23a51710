import numpy as np
import pytest

from secure_fl.leakage import measure as measure_module
from secure_fl.leakage.measure import NotMeasurable, measure_leakage
from secure_fl.leakage.membership import read_leakage
from secure_fl.privacy import randomness, spending
from secure_fl.training.leakage_inputs import INPUTS_FILE, keep_for_leakage, peers_saw
from secure_fl.training.learner import Learner
from secure_fl.training.parameters import Parameters
from secure_fl.update import Source, Update
from tests.privacy.sites import privacy_of, site_data, study

OVERFIT = {"steps": 60, "batch_size": 16, "learning_rate": 0.02, "augmentation": {"views": 1}}


def without_dp(**settings):
    return study(rounds=1, training=OVERFIT, **settings).model_copy(update={"dp": None})


def keep(folder, config, data, seen=True):
    privacy = privacy_of(config, data, folder / "ledger")
    learner = Learner(config, config.sites[0], data, privacy=privacy, self_check=False)
    weights = learner.train(1).update.weights
    keep_for_leakage(folder, Parameters(learner.network).changing, weights if seen else None, data)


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
    assert result.own.auc.low > 0.75
    assert result.control.verdict != "leakage_found"
    assert (result.members, result.non_members, result.reference_patients) == (16, 20, 4)
    assert read_leakage(tmp_path) == result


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
    assert (measure(config, data).own.verdict == "leakage_found") != noise
    assert (tmp_path / "ledger" / "ledger.json").read_bytes() == ledger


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
    keep_for_leakage(tmp_path, {}, None, data)
    with pytest.raises(NotMeasurable, match="no longer those of the run"):
        measure(config, site_data(config, [1] * 4))
    with pytest.raises(NotMeasurable, match="do not fit"):
        measure(config, data)
    (tmp_path / INPUTS_FILE).write_bytes(b"cut")
    with pytest.raises(NotMeasurable, match="damaged"):
        measure(config, data)
    assert read_leakage(tmp_path) is None


def test_peers_saw_the_whole_cohorts_last_mean():
    def saw(config, earlier, upload, sent, mates=None):
        sources = [Source(0, 2, Update(np.float32(mates), np.zeros(0)))] if mates else []
        arrays = np.float32(upload), np.array(sent)
        return peers_saw(config, config.sites[0], earlier, *arrays, sources)

    first = saw(study(), None, [3, 6], [True, True], [0, 3])
    assert first.tolist() == [1, 4]
    assert saw(study(), first, [9], [False, True], [9]).tolist() == [1, 9]
    assert saw(study(), first, [9, 9], [True, True]) is first
    assert saw(study(merge="none"), None, [3, 6], [True, True]) is None
    single = study(cohort_size=1, allow_peer_visibility=True)
    assert saw(single, None, [3, 6], [True, True]).tolist() == [3, 6]
