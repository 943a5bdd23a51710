import json
from itertools import combinations

import numpy as np
import pytest

from secure_fl.errors import InputError
from secure_fl.leakage.membership import attack, calibrated_scores, read_leakage


def scores(patients, shift=0.0, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(shift, 1, patients), rng.normal(0, 1, patients)


def test_a_known_example():
    result = attack(np.array([3.0, 2.0, 1.0]), np.array([2.0, 0.0]))
    assert result.auc.value == 4.5 / 6
    assert result.roc == ((0, 0), (0, 1 / 3), (0.5, 2 / 3), (0.5, 1), (1, 1))
    assert result.low_fpr == ()


@pytest.mark.parametrize(
    ("patients", "shift", "verdict"),
    [
        (200, 1, "leakage_found"),
        (200, 0, "none_found"),
        (8, 0, "too_few_patients"),
        (2, 100, "too_few_patients"),
        (0, 0, "too_few_patients"),
    ],
)
def test_no_verdict_clears_a_site_without_dp(patients, shift, verdict):
    evenly = np.linspace(-2, 2, patients)
    result = attack(evenly + shift, evenly)
    assert result.verdict == verdict
    assert result.without_dp().verdict == verdict.replace("none_found", "not_ruled_out")


def test_a_few_memorised_patients_are_found_though_the_auc_is_near_chance():
    members, others = scores(300)
    members[:12] += 10
    result = attack(members, others)
    assert result.verdict == "leakage_found"
    assert result.auc.low < 0.52


def test_rates_keep_to_their_targets():
    result = attack(*scores(200, 2))
    assert [(rate.target, rate.fpr.value) for rate in result.low_fpr] == [(0.01, 0.01), (0.1, 0.1)]
    assert result.low_fpr[1].tpr.low < 0.764 < result.low_fpr[1].tpr.high


def test_over_every_ranking_false_alarms_are_rare_and_intervals_cover():
    ranks = np.arange(11.0)
    picks = [list(pick) for pick in combinations(range(11), 6)]
    results = [attack(ranks[pick], np.delete(ranks, pick)) for pick in picks]
    assert 0 < np.mean([result.verdict == "leakage_found" for result in results]) <= 0.01
    assert np.mean([result.auc.low < 0.5 < result.auc.high for result in results]) >= 0.945


def test_three_test_patients_are_too_few_however_the_attack_does():
    assert attack(np.zeros(200), np.ones(3)).verdict == "too_few_patients"


def test_equal_scores_show_nothing():
    result = attack(np.zeros(50), np.zeros(50))
    assert (result.verdict, result.auc.value) == ("none_found", 0.5)


def test_calibration_reveals_what_difficulty_hides():
    rng = np.random.default_rng(0)
    difficulty = rng.lognormal(0, 2, 80)
    losses = difficulty * rng.lognormal(0, 0.1, 80) * np.repeat([0.7, 1.0], 40)
    assert attack(-losses[:40], -losses[40:]).verdict != "leakage_found"
    assert attack(*np.split(calibrated_scores(losses, difficulty), 2)).auc.value > 0.95


@pytest.mark.parametrize(("content", "message"), [({"version": 3}, "Upgrade"), ([], "damaged")])
def test_an_unreadable_result_is_refused(tmp_path, content, message):
    assert read_leakage(tmp_path) is None
    (tmp_path / "leakage.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        read_leakage(tmp_path)
