"""What `predict` writes for a model that gives classes or findings, and no mask."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.config.outputs import Outputs
from secure_fl.config.text import visible

TABLE = "predictions.csv"

_FORMULA_STARTS = ("=", "+", "-", "@")


def _key(outputs: Outputs) -> str:
    return "class" if outputs.exclusive else "findings"


def decided(
    outputs: Outputs, label: NDArray[Any], probabilities: NDArray[np.float32]
) -> dict[str, Any]:
    """The content of one image's JSON file."""
    names = outputs.names
    found = names[int(label)] if outputs.exclusive else [names[i] for i in np.flatnonzero(label)]
    chances = dict(zip(names, probabilities.tolist(), strict=True))
    return {"version": 1, _key(outputs): found, "probabilities": chances}


def write_table(path: Path, outputs: Outputs, results: Iterable[Mapping[str, Any]]) -> None:
    """Write a row for each result of `decided`, to which `image` has been added."""
    key = _key(outputs)
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(map(_as_text, ["image", key, *outputs.names]))
        for result in results:
            found = result[key] if outputs.exclusive else "|".join(result[key])
            chances = (f"{chance:.6g}" for chance in result["probabilities"].values())
            table.writerow([_as_text(result["image"]), _as_text(found), *chances])


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return "'" * cell.lstrip().startswith(_FORMULA_STARTS) + visible(cell)
