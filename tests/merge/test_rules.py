import numpy as np
import pytest
import torch
from torch import nn

from secure_fl.merge.means import average, locality, smooth
from secure_fl.merge.table import local_units
from secure_fl.merge.units import NO_UNIT, find_units


def units_of(network):
    return find_units(network, dict(network.named_parameters()))


def test_average_weighs_each_source_by_its_sites():
    models = [np.float32([0.0]), np.float32([3.0]), np.float32([6.0])]
    assert average(models, [1, 2, 3]) == pytest.approx(4.0)


def test_smooth_keeps_local_units_and_averages_the_rest():
    units = units_of(nn.Sequential(nn.Linear(1, 2), nn.LayerNorm(2)))
    score = np.array([[1.0, 0.0], [0.5, 0.5]])
    merged = smooth([np.zeros(8, np.float32), np.ones(8, np.float32)], [1, 3], score, units)
    assert merged.tolist() == [0, 0.75, 0, 0.75, 0.75, 0.75, 0.75, 0.75]
    assert locality(score, [1, 3]).tolist() == [1, 0]


def test_only_majority_units_become_local_up_to_the_share():
    votes = np.array([3, 4, 6, 0, 5, 4])
    assert local_units(votes, 6, 0.9).tolist() == [False, True, True, False, True, True]
    assert local_units(votes, 6, 0.5).tolist() == [False, True, True, False, True, False]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(3, 4), (2, 3)),
        (nn.Linear(3, 4), (2, 5, 3)),
        (nn.Conv2d(4, 4, 3, groups=2), (2, 4, 5, 5)),
        (nn.ConvTranspose2d(6, 4, 2, groups=2), (2, 6, 3, 3)),
        (nn.ConvTranspose3d(3, 4, 2), (2, 3, 2, 2, 2)),
    ],
)
def test_a_units_weights_move_its_activation_and_no_other(layer, shape):
    units, x = units_of(layer), torch.rand(shape) + 1
    for unit in range(4):
        weights = torch.tensor(
            units.spread(np.arange(len(units)), NO_UNIT) == unit, dtype=torch.float32
        )
        nn.utils.vector_to_parameters(weights, layer.parameters())
        active = units.activations(lambda: layer(x)) != 0
        assert active.tolist() == [[i == unit for i in range(4)]] * 2


def test_frozen_layers_and_norms_hold_no_unit():
    network = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2), nn.Linear(2, 1))
    shared = {k: v for k, v in network.named_parameters() if not k.startswith("0.")}
    assert (
        find_units(network, shared).spread(np.arange(1), NO_UNIT).tolist()
        == [NO_UNIT] * 4 + [0] * 3
    )
