"""Volumes cut into slices, most of which show no structure."""

import numpy as np
import pytest
import torch

from secure_fl.config.learning import TrainingConfig
from secure_fl.data.samples import Sample, Split
from secure_fl.tasks.table import task_of
from secure_fl.training.sampling import batches, drawing_odds
from secure_fl.training.validate import Panel
from tests.studies import tiny_study

TASK = task_of(tiny_study())


def volumes(patients, slices):
    """Each patient has a lesion of four pixels in one slice."""
    labels = np.zeros((patients * slices, 4, 4), np.uint8)
    labels[::slices, 0] = 1
    samples = [Sample(np.zeros((1, 4, 4), np.float32), label) for label in labels]
    return Split(samples, tuple(map(tuple, np.arange(len(labels)).reshape(patients, -1).tolist())))


def score(split, predict):
    panel = Panel.of(split)
    labels = torch.tensor(np.stack([split.samples[i].label for i in panel.indices])).long()
    logits = torch.nn.functional.one_hot(predict(labels), 2).movedim(-1, 1).float()
    return panel.score(TASK, TASK.tally(logits, labels))


@pytest.mark.parametrize("shape", [(2, 10), (4, 151), (50, 20)])
def test_the_validation_score_is_each_patients_dice(shape):
    split, slices = volumes(*shape), shape[1]
    assert score(split, torch.zeros_like) == 0
    assert score(split, lambda labels: labels) == 1
    # The lesion's pixels, marked in every slice.
    everywhere = score(split, lambda labels: labels[:1].expand_as(labels))
    assert everywhere == pytest.approx(2 / (slices + 1), rel=0.05)


def test_empty_slices_make_up_at_most_half_of_the_validation_loss():
    split = volumes(2, 10)
    panel = Panel.of(split)
    missed = torch.tensor([float(split.samples[i].label.any()) for i in panel.indices])
    assert panel.loss(missed) == pytest.approx(0.5)


@pytest.mark.parametrize(("share", "expected"), [(0, 0.05), (0.5, 0.5)])
def test_foreground_share_keeps_empty_slices_from_swamping_training(share, expected):
    odds = drawing_odds(TASK, volumes(5, 20), TrainingConfig(foreground_share=share))
    drawn = np.array(list(batches(100, odds, 4, 500, np.random.default_rng(0))))
    assert (drawn % 20 == 0).mean() == pytest.approx(expected, abs=0.03)
