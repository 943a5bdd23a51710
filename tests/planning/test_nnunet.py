"""The plans for a GPU beside those of nnunetv2 2.8.1, which `scripts/nnunet_plans.py` printed."""

import math

import numpy as np
import pytest
import torch

from secure_fl.models.build import restore_network
from secure_fl.models.dynunet import build_dynunet
from secure_fl.planning.complete import completed
from secure_fl.planning.plan import plan_from
from tests.planning.kit import COHORTS, cohort, total_of
from tests.studies import open_study

NNUNET = [
    ("abdominal CT", 8, (0.813, 0.813, 1.0), (128, 128, 128)),
    ("abdominal CT", 24, (0.813, 0.813, 1.0), (192, 192, 192)),
    ("brain MRI", 8, (1.0, 1.0, 1.0), (128, 160, 112)),
    ("brain MRI", 24, (1.0, 1.0, 1.0), (160, 192, 160)),
    ("cardiac MRI", 8, (1.654, 1.654, 5.0), (224, 256, 20)),
    ("cardiac MRI", 24, (1.654, 1.654, 5.0), (224, 256, 20)),
    ("prostate MRI", 8, (0.625, 0.625, 3.0), (256, 320, 20)),
    ("prostate MRI", 24, (0.625, 0.625, 3.0), (320, 320, 24)),
    ("mammograms", 8, (0.085, 0.085), (1024, 1536)),
    ("mammograms", 24, (0.085, 0.085), (2048, 2048)),
    ("stained tissue", 8, (1.0, 1.0), (1024, 1280)),
    ("stained tissue", 24, (1.0, 1.0), (1536, 1536)),
]
SPACING_MARGIN = 0.02
SIDE_MARGIN = 1 / 3
"""nnU-Net counts on half precision, and we do not. So our patch is the smaller one."""


def planned(name, **settings):
    study = open_study(**settings)
    return completed(study, plan_from(total_of(cohort(name), study), study))


@pytest.mark.parametrize(("name", "gigabytes", "spacing", "patch"), NNUNET)
def test_spacing_and_patch_agree_with_nnunet_for_its_network(name, gigabytes, spacing, patch):
    limits = {"device": "gpu", "gigabytes": gigabytes}
    study = planned(name, planning=limits, model={"backbone": "dynunet"})
    # A 2D study lists the rows first.
    size = study.image_size[:: 1 if len(patch) == 3 else -1]
    if study.preprocessing.patches:
        ours = study.preprocessing.spacing or (1, 1)
    else:
        ours = np.divide(cohort(name)[0].sides, size)
    assert np.allclose(ours, spacing, rtol=SPACING_MARGIN)
    assert np.allclose(size, patch, rtol=SIDE_MARGIN)
    assert math.prod(size) >= 0.4 * math.prod(patch)


def kept_bytes(study):
    """What torch keeps for the backward pass, and the weights with gradients and Adam's state."""
    if study.model.backbone == "dynunet":
        with torch.device("meta"):
            network = build_dynunet(study, None).train()
    else:
        network = restore_network(study, {}, None).train().to("meta")
    images = torch.zeros(
        study.training.batch_size, study.input_channels, *study.image_size, device="meta"
    )
    kept = {}

    def keep(tensor):
        storage = tensor.untyped_storage()
        kept[id(storage)] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network(images)
    weights = 16 * sum(each.numel() for each in network.parameters())
    return weights + sum(storage.nbytes() for storage in kept.values())


@pytest.mark.parametrize("name", COHORTS)
def test_what_the_real_network_keeps_leaves_a_fifth_of_the_stated_memory(name):
    study = planned(name, planning={"device": "gpu", "gigabytes": 6})
    # An image that fits as a whole needs no more, but a patch should use the memory.
    assert 0.4 * 6e9 * study.preprocessing.patches < kept_bytes(study) < 0.8 * 6e9
