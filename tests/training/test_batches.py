import threading

import numpy as np
import pytest
import torch

from secure_fl.config.learning import AugmentationConfig
from secure_fl.data.samples import IGNORED, Sample, Split
from secure_fl.data.site import load_site
from secure_fl.files.cache_claims import LIMIT_VARIABLE
from secure_fl.lab.benchmarks.training import write_images
from secure_fl.liveness import progress_count
from secure_fl.models.build import build_network
from secure_fl.prefetch import prefetched
from secure_fl.training.augment import augment, crop, draw_change
from secure_fl.training.crops import Cropper
from secure_fl.training.learner import Learner
from secure_fl.training.views import Views
from tests.studies import tiny_study

STRONG = {"rotation": 25, "gamma": 0.5, "flip_axes": [0]}


def samples(shape, count=6, channels=1):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(count, channels, *shape), dtype=np.uint8)
    return [Sample(image, (image[0] > 200).astype(np.uint8)) for image in images]


def split_of(found):
    return Split(found, tuple((index,) for index in range(len(found))))


def augmented(image, label, settings, rng):
    change = draw_change(image.shape[1:], settings, rng)
    images, labels = augment(image[None], label[None], change[None], len(image), gamma=False)
    return images[0], labels[0]


def watched_views(config, found):
    """Views of the samples, and the list that gets the size of each call of the encoder."""
    network, sizes = build_network(config), []
    network.encode = lambda images: sizes.append(len(images)) or (images,)
    return Views(split_of(found), network, config, b"", 0), sizes


@pytest.mark.parametrize("shape", [(20, 32), (12, 20, 16)])
def test_augmentation_moves_image_and_label_together(shape):
    label = torch.zeros(shape, dtype=torch.uint8)
    label[3:9, 5:15] = 1
    settings = AugmentationConfig(rotation=40, intensity=0, flip_axes=(0,))
    image, moved = augmented(label[None].float(), label, settings, np.random.default_rng(1))
    assert (moved != label).any()
    assert ((image[0] > 0.5) == moved).float().mean() > 0.98


def test_a_flip_mirrors_the_named_axis():
    image = torch.rand(1, 4, 6)
    settings = AugmentationConfig(rotation=0, zoom=0, translation=0, intensity=0, flip_axes=(1,))
    rng = np.random.default_rng(0)
    results = [augmented(image, torch.tensor(1), settings, rng)[0] for _ in range(8)]
    mirrored = [torch.allclose(x, image.flip(2), atol=1e-5) for x in results]
    kept = [torch.allclose(x, image, atol=1e-5) for x in results]
    assert any(mirrored) and any(kept) and all(np.logical_or(mirrored, kept))


def test_half_of_the_crops_are_centred_on_foreground_and_none_on_ignored_pixels():
    label = np.zeros((200, 200), np.uint8)
    label[150, 40], label[:20] = 1, IGNORED
    sample, rng = Sample(label[None], label), np.random.default_rng(0)
    crops = [crop(sample, (8, 8), rng) for _ in range(200)]
    assert all(torch.equal((255 * image[0]).round(), mask.float()) for image, mask in crops)
    assert 80 < sum(int(mask[4, 4] == 1) for _, mask in crops) < 120


@pytest.mark.parametrize("shape", [(16, 16), (8, 12, 8)])
def test_a_view_is_the_same_alone_and_among_grey_colour_and_plain_ones(shape):
    config = tiny_study(1, image_size=shape, channels=3, training={"augmentation": STRONG})
    found = [*samples(shape, 2), *samples(shape, 1, channels=3)]
    cropper = Cropper(split_of(found), config, torch.device("cpu"), 7)
    keys = [(0, 5), (1, 0), (2, 5), (0, 6)]
    images, labels = cropper.on_device(cropper.read(keys))
    for row, key in enumerate(keys):
        image, label = cropper.on_device(cropper.read([key]))
        torch.testing.assert_close(images[row], image[0], atol=1e-6, rtol=0)
        assert torch.equal(labels[row], label[0])
    assert np.array_equal(images[1], found[1].image.repeat(3, axis=0))
    assert not torch.equal(images[0], images[3])


@pytest.mark.parametrize(("views", "fit"), [(3, "resize"), (None, "patches")])
def test_training_depends_neither_on_the_workers_nor_on_the_caches(
    tmp_path, monkeypatch, views, fit
):
    data = write_images(tmp_path, 10, 24)

    def trained(workers, megabytes, gigabytes):
        monkeypatch.setenv(LIMIT_VARIABLE, str(gigabytes))
        training = {"steps": 5, "augmentation": {**STRONG, "views": views}}
        training["cache_megabytes"] = megabytes
        settings = {"training": training, "preprocessing": {"fit": fit}}
        config = tiny_study(1, at={0: {"data": str(data)}}, **settings)
        learner = Learner(config, config.sites[0], load_site(config, config.sites[0]))
        learner._train.workers = learner.validation.workers = workers
        losses = [learner.train(round_).validation_loss for round_ in (1, 2)]
        return losses, learner.weights().tobytes()

    # No cache of images, then a cold one, then a warm one.
    assert trained(0, 0, 0) == trained(0, 256, 1) == trained(3, 256, 1) == trained(1, 0, 1)


def test_workers_read_ahead_but_not_far_and_end_with_the_stream():
    done, before = [], threading.active_count()
    results = prefetched((lambda i=i: done.append(i) or i for i in range(100)), 2)
    assert [next(results), next(results)] == [0, 1]
    results.close()
    assert {0, 1} <= set(done) <= {0, 1, 2, 3}
    assert threading.active_count() == before


def test_an_error_in_a_worker_reaches_the_step():
    with pytest.raises(ZeroDivisionError):
        list(prefetched([lambda: 1, lambda: 1 / 0], 2))


def test_a_fresh_batch_is_encoded_at_once_but_under_dp_each_image_alone():
    training = {"augmentation": {"views": None}}
    for dp, expected in ((None, [4, 4]), ({"epsilon": 8}, [1] * 8)):
        views, sizes = watched_views(tiny_study(1, training=training, dp=dp), samples((16, 16)))
        before = progress_count()
        list(views.stream([[0, 1, 2, 3], [4, 5, 0, 0]], np.random.default_rng(0)))
        assert (sizes, progress_count() - before) == (expected, 2)


def test_the_cache_leaves_its_room_to_plain_images_where_few_augmented_ones_would_fit():
    config = tiny_study(1, image_size=[128, 128], training={"cache_megabytes": 1})
    views, sizes = watched_views(config, samples((128, 128)))
    list(views.stream([range(6)] * 4, np.random.default_rng(0)))
    list(views.plain(range(6)))
    sizes.clear()
    list(views.plain(range(6)))
    assert (sizes, len(views._cache.entries)) == ([], 6)
