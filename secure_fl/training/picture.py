"""The picture of which of a site's units are local, layer by layer."""

import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from secure_fl.merge.scores import Floats
from secure_fl.merge.units import Units


def write_units(units: Units, locality: Floats, site: str, folder: Path) -> None:
    """Write `units.png` and `units.json`. Both derive from the site's data, and stay there."""
    layers = {layer.name: locality[layer.units] for layer in units.layers}
    if not layers:
        return
    folder.mkdir(parents=True, exist_ok=True)
    rounded = {name: values.round(3).tolist() for name, values in layers.items()}
    (folder / "units.json").write_text(json.dumps({"version": 1, "locality": rounded}))
    figure = Figure(figsize=(9, 1.4 + 0.25 * len(layers)), layout="constrained")
    axes = figure.subplots()
    for row, values in enumerate(layers.values()):
        extent = (0, 1, row + 0.45, row - 0.45)
        image = axes.imshow(values[None], "viridis", vmin=0, vmax=1, extent=extent, aspect="auto")
    axes.set_ylim(len(layers) - 0.5, -0.5)
    labels = [f"{name} ({len(v)} units, {np.mean(v):.0%} local)" for name, v in layers.items()]
    axes.set_yticks(range(len(layers)), labels, fontsize=8)
    axes.set_xticks([])
    axes.set_xlabel("the layer's units, first to last")
    axes.set_title(f"{site}: how local each unit is", fontsize=11)
    figure.colorbar(image, ticks=[0, 1]).set_ticklabels(["global", "local"])
    figure.savefig(folder / "units.png", dpi=110)
