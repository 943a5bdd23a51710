import numpy as np
import pytest

from secure_fl.protocol.errors import LocalError
from secure_fl.protocol.sums import Quantity, Sum, Turn, check_values

ROUNDED, EXACT = Quantity("x", 2, 0.1), Quantity("x", 2, 2**24 + 3, exact=True)


def test_turns_are_ordered_by_round_and_then_by_slot():
    assert Turn(0, 0) < Turn(0, 65535) < Turn(1, 0) < Turn(1, 1)


@pytest.mark.parametrize(
    ("quantity", "vector"),
    [
        (ROUNDED, np.float32([-0.1, 0.1])),
        (ROUNDED, np.float64([-0.1, 0.1])),
        (EXACT, np.array([-(2**24) - 3, 2**24 + 3])),
        (EXACT, np.float32([-7, 0])),
        (EXACT, np.uint8([255, 0])),
        (EXACT, np.array([True, False])),
        (Quantity("x", 0, 1), np.float32([])),
    ],
)
def test_values_up_to_the_bound_pass_unchanged(quantity, vector):
    before = vector.copy()
    check_values([quantity], {"x": vector})
    assert np.array_equal(vector, before)


@pytest.mark.parametrize(
    ("quantity", "vector", "problem"),
    [
        *((ROUNDED, np.float32([0, v]), "not finite") for v in (np.nan, np.inf, -np.inf)),
        *((ROUNDED, np.float32([0, v]), "outside") for v in (0.1000001, -0.1000001, 77e12)),
        (EXACT, np.float32([0, np.nan]), "not finite"),
        (EXACT, np.array([0, 2**24 + 4]), "outside"),
        (EXACT, np.array([0, -(2**63)]), "outside"),
        (EXACT, np.uint64([0, 2**64 - 1]), "outside"),
        (EXACT, np.float32([0, 77.5]), "whole number"),
        (ROUNDED, np.zeros(3), "vector of 2"),
        (ROUNDED, np.zeros((2, 1)), "vector of 2"),
        (ROUNDED, np.zeros(2, complex), "vector of 2"),
        (ROUNDED, np.array(["77", "77"]), "vector of 2"),
    ],
)
def test_other_values_are_refused_by_name_and_never_quoted(quantity, vector, problem, recwarn):
    with pytest.raises(LocalError, match=f"'x'.*{problem}") as caught:
        check_values([quantity], {"x": vector})
    texts = {
        "'x' holds a value that is not finite",
        f"'x' holds a value outside ±{quantity.bound:g}",
        "'x' holds a value that is not a whole number",
        "'x' must be a vector of 2 numbers",
    }
    assert str(caught.value) in texts
    assert not recwarn


@pytest.mark.parametrize("names", [[], ["secret"], ["x", "secret"]])
def test_names_must_be_exactly_those_of_the_sum_and_no_other_is_quoted(names):
    with pytest.raises(LocalError, match="exactly") as caught:
        check_values([ROUNDED], {name: np.zeros(2) for name in names})
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(("length", "bound"), [(-1, 1), (1, 0), (1, -1), (1, np.nan), (1, np.inf)])
def test_quantity_needs_a_length_and_a_bound(length, bound):
    with pytest.raises(LocalError, match="'x'"):
        Quantity("x", length, bound)


def test_two_quantities_cannot_share_a_name():
    with pytest.raises(LocalError, match="same name"):
        Sum(Turn(1, 0), 0, (ROUNDED, EXACT), b"")
