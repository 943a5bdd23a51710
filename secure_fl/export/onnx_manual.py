"""The README of an ONNX folder: every step from a file to the network's input, and back."""

from collections.abc import Iterable, Iterator

from secure_fl.data.formats.scan import by
from secure_fl.data.prepare.intensity import DEVIATIONS, PERCENTILES
from secure_fl.data.prepare.pipeline import LUMA, Recipe
from secure_fl.data.prepare.views import THICKER, keeps_slices
from secure_fl.export.card_results import as_text
from secure_fl.export.description import Description
from secure_fl.models.window_layout import LEAST_WEIGHT, OVERLAP, SIGMA

_TEMPLATE = """\
# The model of {site}, in ONNX

{warnings}This {dims}D {task} model is for research, and is not a medical device.
`MODEL_CARD.md` says how it was trained and tested, and what protected its patients. `LICENSE` gives
its terms. `model.onnx` holds both texts in its metadata too.

    pip install -r requirements.txt
    python predict.py IMAGE... --out DIR

That needs Python 3.11 or later, but neither secure-fl nor torch. It takes the same files as
`secure-fl predict`, and writes the same results. In Python, `predict.load()` gives a model with the
methods `predict_files`, `predict` and `preprocess`. The last gives the network's input, against
which you can test a program of your own.

## The network

| Tensor | Type | Shape |
|---|---|---|
| `image` | float32, from 0 to 1 | batch x {input} |
| `logits` | float32 | batch x {output} |

The outputs are, in order: {outputs}.
Any normalisation that the backbone needs is inside the network.

## Preparation

`preparation.json` holds these settings under `recipe`. The files named here are in
`scripts/{package}.zip`, and are the exact definition.

{preparation}

## Post-processing

{finishing}
"""
_LINEAR = (
    "Interpolate linearly between pixel centres, one axis at a time. Where an axis shrinks, widen "
    "the triangular filter by the same factor (`data/prepare/resample.py`)."
)


def _reading(description: Description) -> Iterator[str]:
    recipe, settings = description.recipe, description.recipe.preprocessing
    names = recipe.channel_names or description.site_channels
    order = f" The channels are, in order: {', '.join(map(as_text, names))}." if names else ""
    yield f"Read the image with its rescaling applied, and bright as high (`data/formats/`).{order}"
    if settings.dicom_units == "converted":
        yield "Convert DICOM PET to SUV, and a parametric map to its stated quantity."
    if recipe.dims == 2:
        yield "Turn a picture upright by its orientation tag. Its axes are rows, then columns."
    if recipe.dims == 2 and not recipe.outputs.per_pixel:
        return
    yield "Swap and reverse a volume's axes until they run nearest to right, front and head (RAS)."
    if keeps_slices(settings):
        yield (
            f"If its slices are at least {THICKER:g} times as thick as a pixel is wide, or are "
            "oblique, make them the last axis, and turn them upright without mirroring them "
            "(`data/prepare/views.py`). An axial volume stays as it is."
        )
    if recipe.dims == 2:
        cut = f"into {settings.slices} slices"
        if keeps_slices(settings):
            cut = "along its last axis"
        elif settings.slices == "auto":
            cut = (
                f"along an axis whose spacing is {THICKER:g} times the others' or more, or axially"
            )
        yield (
            f"Cut the volume {cut}. Reverse both axes of each slice, and then swap them. From here "
            "on, each slice is an image by itself (`data/prepare/slices.py`)."
        )


def _scaling(recipe: Recipe) -> Iterator[str]:
    settings = recipe.preprocessing
    by_percentiles = "its percentiles {:g} and {:g}".format(*PERCENTILES)
    by_percentiles += " (if those are equal, its least and greatest value)"
    own = {
        "auto": f"0 and 255 in an 8-bit 2D image, and otherwise {by_percentiles}",
        "percentile": by_percentiles,
        "zscore": f"the mean of the whole file's image, minus and plus {DEVIATIONS} deviations",
    }[settings.intensity]
    ends = [f"{window[0]:g} and {window[1]:g}" if window else own for window in settings.windows]
    each = "; ".join(f"for channel {index}, {text}" for index, text in enumerate(ends))
    yield (
        "Map each channel linearly, so that two values become 0 and 1, and clip it there. They are "
        f"{each if ends[1:] else ends[0]}. "
        + "A single channel is repeated, once for each of these. " * len(ends[1:2])
        + "Red, green and blue share their statistics. " * (not settings.window)
        + "What DICOM marks as padding counts in no statistic, and becomes 0. "
        * (settings.dicom_padding == "ignored")
        + "See `data/prepare/intensity.py`."
    )
    if recipe.channels == 1:
        yield "Turn colour into grey, as {:.3f} red + {:.3f} green + {:.3f} blue.".format(*LUMA)


def _fitting(recipe: Recipe) -> Iterator[str]:
    settings, size = recipe.preprocessing, by(recipe.image_size)
    yield "If DICOM slices are unevenly spaced, make them even (`data/prepare/pipeline.py`)."
    if not settings.patches:
        yield f"Stretch the image to {size}. {_LINEAR}"
    elif settings.spacing:
        yield (
            f"Resample the image to a spacing of {by(settings.spacing)} mm, with each size rounded "
            f"to the nearest whole number. {_LINEAR}"
        )
    if recipe.shift:
        yield f"Apply the site's simulated shift, `{recipe.shift}` (`data/prepare/shifts.py`)."
    if settings.patches:
        yield (
            f"Pad the image with {0.5 if settings.intensity == 'zscore' else 0} to at least "
            f"{size}, equally on both sides. An odd pixel goes at the end."
        )
    if settings.bits == 16:
        yield "Round each value to a multiple of 1 / 65535."
    if settings.neighbours:
        yield (
            "The three channels are the slice before, this slice, and the slice after. A slice "
            "stands in for a neighbour that it lacks."
        )
    elif (recipe.dims, recipe.channels) == (2, 3):
        yield "Repeat a grey image in all three channels."


def _finishing(recipe: Recipe) -> Iterator[str]:
    outputs = recipe.outputs
    if recipe.preprocessing.patches:
        steps = by(max(1, int(size * (1 - OVERLAP))) for size in recipe.image_size)
        yield (
            f"Run the network on windows of {by(recipe.image_size)}, in steps of {steps}. The "
            "last window on each axis ends with the image. Average their logits, weighted by a "
            f"Gaussian that is 1 at the window's centre, has a deviation of {SIGMA:g} of its size, "
            f"and is never below {LEAST_WEIGHT:g} (`models/window_layout.py`). Remove the padding."
        )
    yield f"Take the {'softmax of the logits' if outputs.exclusive else 'sigmoid of each logit'}."
    if not outputs.per_pixel:
        one, several = "The most probable class is the result.", "A finding is present above 0.5."
        yield one if outputs.exclusive else several
        return
    if not outputs.exclusive:
        regions = "; ".join(
            f"{as_text(name)} holds {' and '.join(map(as_text, members))}"
            for name, members in zip(outputs.names, outputs.members, strict=True)
        )
        yield (
            "Score each class with the sum of (probability - 0.5) over the regions that hold it, "
            f"so that the background scores 0. The regions are these: {regions}."
        )
    yield f"Stretch each class's map back to the image's own grid. {_LINEAR}"
    yield f"Give each pixel the class whose map is highest: {_numbered(recipe.classes)}."
    yield "Undo any cutting and turning, so that the mask lies on the file's own pixels."


def _numbered(names: Iterable[str]) -> str:
    return ", ".join(f"{index} {as_text(name)}" for index, name in enumerate(names))


def _steps(texts: Iterable[str]) -> str:
    return "\n".join(f"{number}. {text}" for number, text in enumerate(texts, 1))


def onnx_manual(description: Description, package: str, warnings: Iterable[str]) -> str:
    recipe = description.recipe
    return _TEMPLATE.format(
        site=as_text(description.site),
        warnings="".join(f"**{text}**\n\n" for text in warnings),
        dims=recipe.dims,
        task=recipe.task,
        input=by((recipe.channels, *recipe.image_size)),
        output=by(recipe.outputs.shape(recipe.image_size)),
        outputs=_numbered(recipe.outputs.names),
        package=package,
        preparation=_steps([*_reading(description), *_scaling(recipe), *_fitting(recipe)]),
        finishing=_steps(_finishing(recipe)),
    )
