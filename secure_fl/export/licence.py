"""A model's `LICENSE`: the terms of its trained weights, its pretrained weights and its code."""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from secure_fl.config.history import USUAL_WEIGHTS, history_by_name
from secure_fl.export.description import Description
from secure_fl.models.blend import BLENDED, second_of

LICENCE = "LICENSE"

_PUBLISHERS = {
    "timm/resnet18.a1_in1k": "Ross Wightman's timm",
    "facebook/dinov2-small": "Meta",
    "facebook/sam-vit-base": "Meta",
}
"""The hub's card of each, at its pinned revision, states the Apache License 2.0."""
_TITLE = "The licences of this model\n"
_SUPPLIED = "The licence that came with the starting weights"
_MOST_BYTES = 2**18
_TRAINED = """\
The sites of the study trained this model. Their agreement, and the terms of their data, decide who
may use it and for what. secure-fl knows neither, and this file grants no right to their work. The
model is for research, and is not a medical device.
"""
_PUBLIC = """\
The model holds weights of {name}, which {publisher} published
under the Apache License 2.0, given below. They were modified: parts were left out, layers were
added, and training may have changed them. The data that they were trained on has its own terms.
"""
_OTHER = """\
The model may hold weights from {origin}.
They keep their own licence. {advice}
"""


def _heading(title: str) -> str:
    return f"\n{title}\n{'=' * len(title)}\n\n"


def _text_of(name: str) -> str:
    return (resources.files("secure_fl.export") / "licences" / f"{name}.txt").read_text("utf-8")


def supplied_with(weights: str | None) -> str:
    """Return the licence in a folder of starting weights. It is empty if there is none."""
    files = sorted(Path(weights).expanduser().glob("LICEN[CS]E*")) if weights else []
    texts = []
    for path in filter(Path.is_file, files):
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES).decode(errors="replace")
        # Of an exported model's file, all else is written anew.
        texts.append(text.partition(_heading(_SUPPLIED))[2] if text.startswith(_TITLE) else text)
    return "\n".join(filter(None, texts))


def _starts(description: Description) -> Iterator[str]:
    """Yield where each network's weights began: a key of `_PUBLISHERS`, or else a phrase."""
    model = description.model
    origin = history_by_name(model).origin
    if origin == "public":
        yield USUAL_WEIGHTS[model.backbone]
    elif origin == "unknown":
        yield repr(model.weights) if model.weights else f"the code {model.backbone!r}"
    if BLENDED in description.network:
        backbone = second_of(description.network)[0].backbone
        is_usual = description.history.origin == "public"
        yield USUAL_WEIGHTS[backbone] if is_usual else "the start of the study's private model"


def licence_text(description: Description, supplied: str = "") -> str:
    """`supplied` is the licence that came with the starting weights."""
    starts = list(dict.fromkeys(_starts(description)))
    advice = "secure-fl does not know it. Find it, and add it here, before you pass the model on."
    if supplied:
        advice = "What came with them is at the end of this file."
    paragraphs = [
        _PUBLIC.format(name=start, publisher=_PUBLISHERS[start])
        if start in _PUBLISHERS
        else _OTHER.format(origin=start, advice=advice)
        for start in starts
    ]
    sections = {
        "The trained weights": _TRAINED,
        "Pretrained weights": "\n".join(paragraphs) or "None: training began at random numbers.\n",
        "The code in this folder, which is from secure-fl": _text_of("MIT"),
        "The Apache License": _text_of("Apache-2.0") if _PUBLISHERS.keys() & starts else "",
        _SUPPLIED: supplied,
    }
    return _TITLE + "".join(_heading(title) + text for title, text in sections.items() if text)
