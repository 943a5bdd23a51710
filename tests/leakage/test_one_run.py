import numpy as np
import pytest

from secure_fl.leakage.one_run import judge, lower_bound


@pytest.mark.parametrize(
    ("arguments", "known"),
    [
        ((100, 100, 75, 0), 0.702),
        ((1000, 100, 75, 1e-4), 0.673),
        ((100000, 1510, 1439, 1e-5), 2.675),
    ],
)
def test_published_bounds_are_reproduced(arguments, known):
    assert lower_bound(*arguments) == pytest.approx(known, abs=1e-3)


@pytest.mark.parametrize("correct", [0, 50])
def test_chance_shows_nothing(correct):
    assert lower_bound(200, 100, correct, 1e-5) == 0


def test_an_audit_too_small_to_contradict_the_claim_says_so():
    included = np.arange(200) % 2 == 0
    perfect = included.astype(float)
    assert judge(perfect, included, 1.0, 1e-5).violated
    weak = judge(perfect, included, 8.0, 1e-5)
    assert weak.lower_bound == weak.ceiling
    assert not weak.violated
    assert "could not have contradicted" in weak.sentence
