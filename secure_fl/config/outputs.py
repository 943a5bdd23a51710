"""What a study's network outputs. Free of torch, so that every party can ask."""

from dataclasses import dataclass
from typing import Literal

TaskName = Literal["segmentation", "classification"]


@dataclass(frozen=True)
class Outputs:
    """All that data, models and reports need to know of the task. `tasks` holds the rest."""

    names: tuple[str, ...]
    """One for each output channel."""
    per_pixel: bool
    """Whether the labels are masks, and the network gives its outputs at every pixel."""
    score: str
    """The name of a site's score."""
    compared_by: str
    """The name of the score by which methods are compared."""

    def __len__(self) -> int:
        return len(self.names)

    def shape(self, image_size: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one image's logits."""
        return (len(self), *image_size) if self.per_pixel else (len(self),)


def outputs_of(task: TaskName, classes: tuple[str, ...]) -> Outputs:
    return {
        "segmentation": Outputs(classes, True, "Dice", "Dice"),
        "classification": Outputs(classes, False, "accuracy", "balanced accuracy"),
    }[task]
