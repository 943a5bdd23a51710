import pytest
import torch

from secure_fl.lab.benchmarks import monai_loop
from secure_fl.lab.benchmarks.ct import ct_study, write_volumes
from secure_fl.lab.benchmarks.training import image_study, throughput, write_images
from secure_fl.training import learner
from tests.studies import TINY_UNET

SETTINGS = {
    "model": TINY_UNET,
    "training": {"steps": 2, "batch_size": 2, "augmentation": {"views": None, "gamma": 0.5}},
}


@pytest.mark.parametrize("size", [(16, 16), (8, 8, 8)])
def test_both_loops_train_on_the_same_number_and_size_of_images(tmp_path, monkeypatch, size):
    if len(size) == 2:
        config = image_study(write_images(tmp_path / "data", 3, 16), 16, **SETTINGS)
    else:
        data = write_volumes(tmp_path / "data", 2, 3, (32, 32, 16))
        config = ct_study(data, 3, 1.5, image_size=size, **SETTINGS)
    seen, build = [], learner.build_network

    def watched(*args, **kwargs):
        network, shapes = build(*args, **kwargs), []
        network.head.register_full_backward_pre_hook(lambda _, out: shapes.append(out[0].shape))
        seen.append(shapes)
        return network

    for module in (learner, monai_loop):
        monkeypatch.setattr(module, "build_network", watched)
    found = throughput(config, tmp_path, torch.device("cpu"), repeats=1)
    assert seen == [[(2, len(config.classes), *size)] * 4] * 2
    assert found["ratio"] == found["images_a_second"] / found["monai_images_a_second"] > 0
