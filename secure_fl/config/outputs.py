"""What a study's network outputs. Free of torch, so that every party can ask."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

TaskName = Literal["segmentation", "classification", "multilabel"]


def _from_pairs(value: object) -> object:
    pairs = isinstance(value, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)
        for pair in value
    )
    found = dict(value) if pairs and isinstance(value, list | tuple) else value
    if not isinstance(found, dict):
        return found
    return {name: [own] if isinstance(own, str) else own for name, own in found.items()}


# Stored as pairs. The order is that of the outputs, and hashes and journals sort a mapping's keys.
Regions = Annotated[
    dict[str, Annotated[tuple[str, ...], Field(min_length=1)]],
    Field(min_length=1, max_length=255),
    BeforeValidator(_from_pairs),
    PlainSerializer(lambda regions: [[name, list(own)] for name, own in regions.items()]),
]


@dataclass(frozen=True)
class Outputs:
    """All that data, models and reports need to know of the task. `tasks` holds the rest."""

    names: tuple[str, ...]
    """One for each output channel."""
    members: tuple[tuple[str, ...], ...]
    """The classes that each output stands for: several for a region, otherwise one."""
    per_pixel: bool
    """Whether the labels are masks, and the network gives its outputs at every pixel."""
    exclusive: bool
    """Whether exactly one output is true (a softmax), or each is true or false by itself."""
    score: str
    """The name of a site's score."""
    compared_by: str
    """The name of the score by which methods are compared."""

    def __len__(self) -> int:
        return len(self.names)

    @property
    def has_background(self) -> bool:
        """Whether the first output is the background."""
        return self.per_pixel and self.exclusive

    def shape(self, image_size: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one image's logits."""
        return (len(self), *image_size) if self.per_pixel else (len(self),)

    def annotated(self, annotates: Collection[str] | None) -> tuple[int, ...]:
        """The outputs, besides the background, that a site's labels say something about."""
        return tuple(
            index
            for index, (name, members) in enumerate(zip(self.names, self.members, strict=True))
            if (index or not self.has_background)
            and (annotates is None or name in annotates or set(members) <= set(annotates))
        )


def outputs_of(task: TaskName, classes: tuple[str, ...], regions: Regions | None) -> Outputs:
    if regions:
        return Outputs(tuple(regions), tuple(regions.values()), True, False, "Dice", "Dice")
    each = tuple((name,) for name in classes)
    return {
        "segmentation": Outputs(classes, each, True, True, "Dice", "Dice"),
        "classification": Outputs(classes, each, False, True, "accuracy", "balanced accuracy"),
        "multilabel": Outputs(classes, each, False, False, "AUC", "AUC"),
    }[task]


def check_regions(
    task: TaskName, classes: Sequence[str], regions: Mapping[str, Sequence[str]]
) -> None:
    """Raise `ValueError` unless each region is its own union of foreground classes."""
    if task != "segmentation":
        raise ValueError(f"regions: are parts of a mask, and `task: {task}` has none. Remove them")
    seen: dict[frozenset[str], str] = {}
    for name, members in regions.items():
        if unknown := [member for member in members if member not in classes[1:]]:
            raise ValueError(
                f"regions: {name!r} lists {unknown[0]!r}, which is not a foreground class. "
                f"Use any of: {', '.join(classes[1:])}"
            )
        if (twin := seen.setdefault(frozenset(members), name)) != name:
            raise ValueError(f"regions: {twin!r} and {name!r} hold the same classes. Remove one")


def check_annotates(key: str, outputs: Outputs, annotates: Sequence[str]) -> None:
    """Raise `ValueError` unless every name counts towards some output."""
    if outputs.exclusive and not outputs.per_pixel:
        raise ValueError(
            f"{key}: in classification an image's one class rules out all others. Remove it, or "
            "use `task: multilabel`"
        )
    used = {
        name
        for index in outputs.annotated(annotates)
        for name in (outputs.names[index], *outputs.members[index])
    }
    background = outputs.names[:1] if outputs.has_background and used else ()
    if idle := [name for name in annotates if name not in (*used, *background)]:
        choices = ", ".join(outputs.names[index] for index in outputs.annotated(None))
        raise ValueError(
            f"{key}: {idle[0]!r} is not something that the model finds. Use any of: {choices}"
        )
