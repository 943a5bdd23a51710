"""What CT volumes cost to load and to predict. Each figure comes from a process of its own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from secure_fl.data.prepare.fingerprints import SETTLED_SECONDS
from secure_fl.data.samples import IGNORED
from secure_fl.errors import InputError, RunError
from secure_fl.files.cache_claims import FOLDER_VARIABLE, LIMIT_VARIABLE
from secure_fl.lab.benchmarks.ct import Shape, write_volumes

Figures = dict[str, float]
Measure = Callable[..., Figures]


def _apart(name: str, cache: Path, *arguments: Any) -> Figures:
    """Call a function of `volumes_worker` in a new process, on one thread."""
    command = [sys.executable, "-m", "secure_fl.lab.benchmarks.volumes_worker", name]
    own = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    own |= {FOLDER_VARIABLE: str(cache), LIMIT_VARIABLE: ""}
    done = subprocess.run(
        [*command, json.dumps(arguments, default=str)],
        env=os.environ | own,
        cwd=Path(__file__).parents[3],
        stdout=subprocess.PIPE,
        check=False,
    )
    if done.returncode:
        raise RunError(
            f"the measurement `{name}` ended with code {done.returncode}. If memory ran out, give "
            "a smaller --shape"
        )
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _check(classes: Sequence[int], shape: Shape) -> None:
    if not all(2 <= count <= IGNORED for count in classes):
        raise InputError(f"--classes: give numbers from 2 to {IGNORED}")
    if min(shape) < 16:
        raise InputError("--shape: give at least 16 voxels along each axis")


def bench_loading(volumes: int, classes: int, shape: Shape, measure: Measure = _apart) -> Figures:
    """Start twice on `volumes`, and once on a tenth of them, which MONAI reads too."""
    _check([classes], shape)
    if volumes < 10:
        raise InputError("--volumes: give 10 or more, since a tenth are loaded for comparison")
    with TemporaryDirectory() as scratch:
        root, few = Path(scratch), volumes // 10
        data = write_volumes(root / "all", volumes, classes, shape)
        tenth = write_volumes(root / "tenth", few, classes, shape)
        theirs = measure("with_monai", root, tenth)
        small = measure("start", root / "other cache", tenth, classes)
        # Files this new would be hashed at every start, which a hospital's are not.
        time.sleep(max(0, (data / "labels").stat().st_ctime + SETTLED_SECONDS - time.time()))
        first, second = (measure("start", root / "cache", data, classes) for _ in range(2))
        size = sum(path.stat().st_size for path in (root / "cache").rglob("*"))
    monai_seconds = theirs["seconds"] / few
    return {
        "first_start_seconds": first["seconds"],
        "second_start_seconds": second["seconds"],
        "second_start_speedup": first["seconds"] / second["seconds"],
        "seconds_a_volume": first["seconds"] / volumes,
        "monai_seconds_a_volume": monai_seconds,
        "first_start_ratio_vs_monai": first["seconds"] / volumes / monai_seconds,
        "peak_bytes": first["peak_bytes"],
        "peak_bytes_for_a_tenth": small["peak_bytes"],
        "memory_ratio_for_ten_times": first["peak_bytes"] / small["peak_bytes"],
        "second_start_peak_bytes": second["peak_bytes"],
        "cache_bytes_a_volume": size / volumes,
    }


def bench_inference(
    classes: Sequence[int], shape: Shape, measure: Measure = _apart
) -> dict[int, Figures]:
    """For each number of classes, predict and score one volume at its own spacing."""
    _check(classes, shape)
    found: dict[int, Figures] = {}
    for count in classes:
        with TemporaryDirectory() as scratch:
            data = write_volumes(Path(scratch, "data"), 1, count, shape, noise=0)
            found[count] = measure("predict", Path(scratch), data, count)
        found[count]["memory_ratio"] = found[count]["peak_bytes"] / found[classes[0]]["peak_bytes"]
    return found
