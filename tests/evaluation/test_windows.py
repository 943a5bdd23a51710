import monai
import numpy as np
import pytest
import torch

from secure_fl.data.formats.scan import Uneven
from secure_fl.data.prepare.resample import pad
from secure_fl.data.samples import Grid, Sample
from secure_fl.liveness import progress_count
from secure_fl.models import windows
from secure_fl.models.inference import windows_of
from secure_fl.models.window_layout import OVERLAP
from secure_fl.tasks import whole_masks
from secure_fl.tasks.table import task_of
from tests.data.files import study
from tests.pretend_gpu import pretend_gpu

CLASSES = ["background", "a", "b", "c", "d"]


def scene(shape, outputs):
    """An image, and a network whose result at a pixel depends on where the window lies."""
    torch.manual_seed(0)
    convolution = getattr(torch.nn, f"Conv{len(shape)}d")(1, outputs, 3, padding=1)
    convolution.weight.data *= 20
    return np.random.default_rng(0).random((1, *shape), np.float32) - 0.5, convolution


def blended(network, image, window):
    """The whole image's logits, as a batch of one."""
    each = windows_of(network, lambda box: image[:, *box], image.shape, window)
    whole = tuple(slice(0, size) for size in image.shape[1:])
    return windows.Blend(each, whole, image.shape[1]).part(whole)[None]


@pytest.mark.parametrize(
    ("shape", "window"), [((21, 30), (8, 8)), ((9, 40), (9, 7)), ((19, 8, 13), (6, 8, 5))]
)
def test_windows_are_blended_as_monai_blends_them_and_run_in_batches(shape, window):
    image, network = scene(shape, 3)
    with torch.no_grad():
        expected = monai.inferers.sliding_window_inference(
            torch.from_numpy(image)[None], window, 1, network, OVERLAP, "gaussian"
        )
    batches, before = [], progress_count()
    network.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    found = blended(network, image, window)
    assert torch.allclose(found, expected, atol=1e-5)
    assert min(batches) > 1
    assert progress_count() - before >= len(batches)
    assert network.training


UNEVEN = Uneven(2, (0.0, 0.5, 2.0, 2.5, 4.0, 5.5, 6.0))


@pytest.mark.parametrize("regions", [None, {"ab": ["a", "b"], "b": ["b"], "c": ["c"], "d": ["d"]}])
@pytest.mark.parametrize(
    "grid",
    [
        Grid((37, 29), (37, 29), None),
        Grid((50, 11), (23, 5), None),
        Grid((33, 21, 17), (33, 21, 17), None),
        Grid((40, 9, 30), (27, 22, 13), None),
        Grid((5, 50, 7), (31, 4, 15), None, UNEVEN),
    ],
)
def test_tiles_and_columns_give_the_mask_that_the_whole_map_would(monkeypatch, grid, regions):
    window = (6,) * len(grid.shape)
    task = task_of(study(".", classes=CLASSES, regions=regions))
    task.image_size = window
    image, network = scene(grid.scaled, len(task.outputs))
    sample = Sample(pad(image, window), np.zeros((), np.uint8))
    expected = task.decide(task.activate(blended(network, sample.image, window))[0].numpy(), grid)
    monkeypatch.setattr(whole_masks, "_TILES", {2: (3, 9), 3: (4, 9, 9)})
    monkeypatch.setattr(whole_masks, "COLUMN_LIMITS", [(0, 2)])
    (found,) = whole_masks.predict_masks(task, network, [(sample, grid)])
    assert len(np.unique(expected)) > 2
    assert np.array_equal(found, expected)


def test_the_scores_that_are_held_do_not_grow_with_the_image(monkeypatch):
    monkeypatch.setattr(whole_masks, "COLUMN_LIMITS", [(2**16, 1)])
    monkeypatch.setattr(whole_masks, "_TILES", {2: (8, 64)})
    task, held = task_of(study(".", classes=CLASSES, image_size=[16, 16])), []

    class Watched(windows.Blend):
        def part(self, box):
            logits = super().part(box)
            held.append(self._sums.nbytes)
            return logits

    monkeypatch.setattr(whole_masks, "Blend", Watched)
    for shape in [(400, 20), (20, 900), (200, 300)]:
        image, network = scene(shape, len(CLASSES))
        sample = Sample(image, np.zeros((), np.uint8))
        next(whole_masks.predict_masks(task, network, [(sample, Grid(shape, shape, None))]))
    assert 0 < max(held) <= 2**16


def test_a_gpu_blends_the_windows_itself_and_takes_four_large_ones_at_once(monkeypatch):
    monkeypatch.setattr("secure_fl.models.inference._VALUES_A_BATCH", 1)
    task, batches = task_of(study(".", classes=CLASSES, image_size=[8, 8])), []
    image, network = scene((12, 36), len(CLASSES))
    images = [(Sample(image, np.zeros((), np.uint8)), Grid((20, 50), (12, 36), None))]
    (expected,) = whole_masks.predict_masks(task, network, images)
    network.register_forward_pre_hook(lambda _, x: batches.append((len(x[0]), x[0].is_cuda)))
    with pretend_gpu():
        (found,) = whole_masks.predict_masks(task, network.to("cuda"), images)
    assert np.array_equal(found, expected)
    assert batches == [(4, True)] * 4
