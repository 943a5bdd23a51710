import numpy as np
import pytest
import torch
from torch import nn

from secure_fl.screening.kernel import agreement


def autograd_kernel(body, head, x):
    """The final-layer NTK from its definition, one row an image and position."""
    features = body(x).detach()

    def logits(*parameters):
        values = dict(zip(("weight", "bias"), parameters, strict=True))
        return torch.func.functional_call(head, values, features).movedim(1, -1).flatten(0, -2)

    parts = torch.autograd.functional.jacobian(logits, (head.weight, head.bias))
    jacobian = torch.cat([part.flatten(2) for part in parts], dim=2)
    kernel = torch.einsum("icp,jcp->ij", jacobian, jacobian).double()
    centre = torch.eye(len(kernel)).double() - 1 / len(kernel)
    return centre @ kernel @ centre, features.movedim(1, -1).flatten(0, -2).numpy()


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_closed_form_equals_the_kernel_of_autograd_jacobians(task):
    torch.manual_seed(0)
    dense = task == "classification"
    x = torch.randn(7, 4) if dense else torch.randn(2, 4, 3, 3)

    def layer(a, b):
        return nn.Linear(a, b) if dense else nn.Conv2d(a, b, 1)

    (k1, rows1), (k2, rows2) = (
        autograd_kernel(nn.Sequential(layer(4, 9), nn.Tanh()), layer(9, 3), x) for _ in range(2)
    )
    expected = float((k1 * k2).sum() / k1.norm() / k2.norm())
    assert expected < 0.99
    assert agreement(rows1, rows2) == pytest.approx(expected, abs=1e-5)


def test_correction_removes_the_agreement_of_few_unrelated_rows():
    pairs = np.random.default_rng(0).normal(size=(50, 2, 8, 256)).astype(np.float32)
    assert np.mean([agreement(x, y) for x, y in pairs]) > 0.9
    assert abs(np.mean([agreement(x, y, unbiased=True) for x, y in pairs])) < 0.1
    assert agreement(pairs[0, 0], 3 * pairs[0, 0], unbiased=True) == pytest.approx(1)


def test_too_few_or_constant_rows_of_the_sites_own_say_nothing():
    rows = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)
    assert agreement(rows[:3], rows[:3]) is None
    assert agreement(np.ones_like(rows), rows) is None


@pytest.mark.parametrize("value", [1.0, np.nan, np.inf])
def test_a_dead_or_non_finite_candidate_does_not_agree(value):
    rows = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)
    assert agreement(rows, np.full_like(rows, value)) == 0
