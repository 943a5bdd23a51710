import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from secure_fl.data.formats.scan import Scan, Unusable
from secure_fl.data.prepare.pipeline import prepare_mask, restore
from secure_fl.data.prepare.resample import pad, resize, unpad
from tests.data.files import prepare_image, recipe, scene

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 400))


def one_hot(labels):
    return np.stack([labels == 0, labels == 1]).astype(np.float32)


@given(SIZES, SIZES)
def test_resizing_agrees_with_pillow(old, new):
    array = np.random.default_rng(0).random(old, np.float32)
    expected = Image.fromarray(array).resize(new[::-1], Image.Resampling.BILINEAR)
    assert np.allclose(resize(array, new), expected, atol=1e-5)


@given(SIZES, SIZES)
def test_padding_is_undone_exactly(shape, least):
    array = np.random.default_rng(0).random((2, *shape))
    assert pad(array, least).shape[1:] == tuple(np.maximum(shape, least))
    assert np.array_equal(unpad(pad(array, least), shape), array)


def test_a_37_by_51_by_9_volume_is_padded_and_cropped_back():
    image, mask = scene(shape=(37, 51, 9))
    plan = recipe(image_size=[48, 32, 16], preprocessing={"fit": "patches"})
    prepared, grid = prepare_image(Scan(image[None]), plan)
    label = prepare_mask(mask, grid, plan)
    assert prepared.shape[1:] == label.shape == (48, 51, 16)
    assert np.array_equal(prepared[0] > 0.5, label)
    assert np.array_equal(restore(one_hot(label), grid), mask)


def test_spacing_resamples_and_the_result_returns_to_the_original_grid():
    image, mask = scene(shape=(20, 20, 6))
    plan = recipe(image_size=[8, 8, 8], preprocessing={"fit": "patches", "spacing": [1, 1, 1]})
    prepared, grid = prepare_image(Scan(image[None], spacing=(1, 2, 3)), plan)
    assert prepared.shape == (1, 20, 40, 18)
    assert np.array_equal(restore(one_hot(prepare_mask(mask, grid, plan)), grid), mask)
    for spacing, message in ((None, "does not state"), ((1e3, 1e3, 1e3), "past the limit")):
        with pytest.raises(Unusable, match=message):
            prepare_image(Scan(image[None], spacing), plan)


def test_a_blank_or_nearly_blank_image_stays_finite_and_keeps_what_it_shows():
    array = np.zeros((1, 40, 40), np.uint16)
    assert not prepare_image(Scan(array), recipe(image_size=[40, 40]))[0].any()
    array[0, 3, 3] = 900
    assert prepare_image(Scan(array), recipe(image_size=[40, 40]))[0][0, 3, 3] == 1
