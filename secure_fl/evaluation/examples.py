"""A picture of a model's predictions beside the labels. It shows patients."""

from pathlib import Path

from torch import nn

from secure_fl.data.samples import Split
from secure_fl.data.sheet import best_slice, save_sheet, tile
from secure_fl.tasks.base import Task

_PATIENTS = 6


def draw_examples(network: nn.Module, task: Task, split: Split, path: Path) -> None:
    """Draw the first few patients, whatever their scores."""
    tiles = []
    for position, *_ in split.patients[:_PATIENTS]:
        sample = split.samples[position]
        (output,) = task.probabilities(network, [sample.image])
        predicted = task.decide(output)
        if not task.outputs.per_pixel:
            names = task.classes[int(sample.label)], task.classes[int(predicted)]
            tiles.append(tile(sample.image, sample.label, "{}; predicted {}".format(*names)))
            continue
        name = split.origins[position].name if split.origins else "label"
        at = best_slice(sample.label, sample.image.shape[-1])
        tiles.append(tile(sample.image, sample.label, name, at))
        tiles.append(tile(sample.image, predicted, "predicted", at))
    save_sheet(tiles, task.classes[1:] if task.outputs.per_pixel else (), path)
