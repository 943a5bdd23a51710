"""Generated sites whose labels are findings, nested regions or two organs."""

import numpy as np

from tests.data.files import save
from tests.studies import TINY_UNET, site_name, tiny_study

SIZE = 24
FINDINGS = ["spot", "bar", "hole"]
TUMOUR = ["background", "rim", "core"]
REGIONS = {"whole": ["rim", "core"], "core": ["core"]}
ORGANS = ["background", "bright", "dark"]
UNET = {**TINY_UNET, "arguments": {"channels": [8, 16], "strides": [2], "num_res_units": 1}}


def _disc(rng, radius, centre=None):
    row, column = rng.integers(radius, SIZE - radius, 2) if centre is None else centre
    rows, columns = np.ogrid[:SIZE, :SIZE]
    return (rows - row) ** 2 + (columns - column) ** 2 <= radius**2


def _picture(rng, values):
    return (values + rng.normal(0, 12, values.shape)).clip(0, 255).astype(np.uint8)


def findings(rng):
    present = rng.random(3) < 0.5
    values = np.full((SIZE, SIZE), rng.uniform(90, 150))
    values[rng.integers(SIZE)] += 60 * present[1]
    values += 80 * present[0] * _disc(rng, 2) - 80 * present[2] * _disc(rng, 2)
    return _picture(rng, values), "|".join(np.array(FINDINGS)[present]) or "No Finding"


def tumour(rng):
    centre = rng.integers(8, SIZE - 8, 2)
    mask = _disc(rng, 7, centre).astype(np.uint8) + _disc(rng, 3, centre + rng.integers(-2, 3, 2))
    return _picture(rng, rng.uniform(20, 110) + rng.uniform(35, 65) * mask), mask


def organs(rng):
    row, other = rng.integers(5, SIZE - 5, 2)
    mask = (_disc(rng, 4, (row, 6)) + 2 * _disc(rng, 4, (other, 17))).astype(np.uint8)
    return _picture(rng, np.array([128, 220, 40])[mask]), mask


def write_site(folder, draw, seed, counts, relabel=lambda mask: mask):
    """A manifest with `counts` patients in train, val and test."""
    rng, lines = np.random.default_rng(seed), ["image,label,patient,split"]
    for number, side in enumerate(np.repeat(["train", "val", "test"], counts)):
        image, label = draw(rng)
        save(folder / f"images/{number}.png", image)
        if not isinstance(label, str):
            save(folder / f"labels/{number}.png", relabel(label).astype(np.uint8))
            label = f"labels/{number}.png"
        lines.append(f"images/{number}.png,{label},p{number},{side}")
    (folder / "list.csv").write_text("\n".join(lines) + "\n")
    return str(folder / "list.csv")


def study_of(folder, draw, sites, counts, at=None, relabel=None, **settings):
    entries = {}
    for i in range(sites):
        change = (relabel or {}).get(i, lambda mask: mask)
        data = write_site(folder / site_name(i), draw, i, counts, change)
        entries[i] = {"data": data, **(at or {}).get(i, {})}
    usual = {"image_size": [SIZE, SIZE], "model": UNET}
    return tiny_study(sites, at=entries, **usual | settings)
