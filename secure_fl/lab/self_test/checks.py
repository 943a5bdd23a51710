"""The checks: short studies on generated images, and the training benchmark."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from secure_fl.config.history import USUAL_WEIGHTS
from secure_fl.config.study import StudyConfig
from secure_fl.errors import RunError
from secure_fl.export.predict import load_model
from secure_fl.federation.progress import Event, RoundFinished
from secure_fl.lab.benchmarks.training import bench_training
from secure_fl.models.build import build_network
from secure_fl.models.devices import without_tf32
from secure_fl.simulation.simulate import simulate
from secure_fl.storage.earlier_models import IN_HOUSE
from secure_fl.storage.run_state import SITES
from secure_fl.storage.summary import Summary

TOLERANCE = 1e-2
"""Of the largest output. Rounding stays far below this, and a wrong kernel far above."""

_SITE = "site-0"
_VOLUMES: dict[str, Any] = {
    "image_size": [32] * 3,
    "channels": 1,
    "preprocessing": {"fit": "patches"},
}
_DP = {"epsilon": 8, "steps": 2, "sample_rate": 1}


@dataclass(frozen=True)
class Check:
    run: Callable[[str, Path], str]
    """Takes the device and an empty folder. It returns what it found, and raises if that is bad."""
    weights: tuple[str, ...] = ()
    """The pinned models that it needs."""


def _study(device: str, model: dict[str, Any], sites: int = 3, **settings: Any) -> StudyConfig:
    usual = {
        "classes": ["background", "organ"],
        "image_size": [64, 64],
        "model": model,
        "training": {"steps": 2, "batch_size": 2},
        "sites": [{"name": f"site-{n}", "data": f"phantom:{n}:8"} for n in range(sites)],
        "rounds": 1,
        "engine": "in_process",
        "resources": {"device": device},
    }
    return StudyConfig.model_validate(usual | settings)


def _outputs(config: StudyConfig, model: Path, device: str) -> Tensor:
    shape = 1, config.input_channels, *config.image_size
    image = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), without_tf32():
        outputs: Tensor = load_model(model, device).network(image.to(device))
    if not outputs.isfinite().all():
        raise RunError(f"the model gives NaN or infinite values on `{device}`")
    return outputs.cpu()


def _compare(found: Tensor, expected: Tensor, other: str) -> str:
    gap = float((found - expected).abs().max() / expected.abs().max())
    finding = f"outputs differ from {other} by {gap:.1e}" if gap else f"outputs equal {other}"
    if not gap <= TOLERANCE:
        raise RunError(finding)
    return finding


def _require_training(config: StudyConfig, summary: Summary, folder: Path, device: str) -> None:
    """A site undoes a round that goes wrong, so a study can finish and have learnt nothing."""
    for site in summary.sites.values():
        if (site.status, site.device, site.warnings) != ("finished", device, ()):
            raise RunError(f"a site ended as {site.status} on `{site.device}`: {site.warnings}")
    trained = load_model(folder / SITES / _SITE / "model", "cpu").network.state_dict()
    initial = build_network(config).trainable()
    if all(torch.equal(trained[name], tensor) for name, tensor in initial.items()):
        raise RunError("training changed no weight")


def _train(model: dict[str, Any], settings: dict[str, Any], device: str, folder: Path) -> str:
    config = _study(device, model, **settings)
    _require_training(config, simulate(config, folder), folder, device)
    site = folder / SITES / _SITE
    if config.dp and not (site / IN_HOUSE).is_dir():
        raise RunError(f"the site made no {IN_HOUSE} model")
    found = _outputs(config, site / "model", device)
    if device == "cpu":
        return "trained and exported"
    return _compare(found, _outputs(config, site / "model", "cpu"), "the CPU's")


def _interrupt(event: Event) -> None:
    if isinstance(event, RoundFinished):
        raise _Interrupted


class _Interrupted(BaseException):
    """Stands for Ctrl-C, which must still end the self-test itself."""


def _resume(device: str, folder: Path) -> str:
    training = {"steps": 2, "batch_size": 2, "mixed_precision": False}
    config = _study(device, {"backbone": "unet"}, rounds=2, training=training)
    runs = resumed, unbroken = folder / "resumed", folder / "unbroken"
    with without_tf32():
        with suppress(_Interrupted):
            simulate(config, resumed, listener=_interrupt)
        _require_training(config, simulate(config, resumed, resume=True), resumed, device)
        simulate(config, unbroken)
    found, expected = (_outputs(config, run / SITES / _SITE / "model", device) for run in runs)
    return _compare(found, expected, "an unbroken run's")


def _benchmark(case: str, device: str, folder: Path) -> str:
    steps, repeats = (1, 1) if device == "cpu" else (25, 3)
    line = "{images_a_second:.2f} images a second, {ratio:.2f} times a MONAI loop"
    return line.format(**bench_training(case, device, steps, repeats))


def _training(backbone: str, model: dict[str, Any] | None = None, **settings: Any) -> Check:
    # The in-house model of a study with the probe is a ResNet-18.
    needed = (backbone, "resnet18") if backbone == "probe" else (backbone,)
    return Check(
        partial(_train, {"backbone": backbone, **(model or {})}, settings),
        tuple(USUAL_WEIGHTS[name] for name in needed if name in USUAL_WEIGHTS),
    )


CHECKS = {
    "resnet18": _training("resnet18"),
    "unet": _training("unet", **_VOLUMES),
    "segresnet": _training("segresnet", task="classification"),
    "dynunet": _training("dynunet", {"width": 8}, **_VOLUMES),
    "dinov2": _training("dinov2", {"adapter": "lora"}),
    # Each site would export its own copy of SAM's 360 MB.
    "sam": _training("sam", {"adapter": "lora", "decoder": "h_sam"}, sites=1),
    "dp-joint": _training("probe", dp=_DP),
    "dp-separate": _training("unet", dp=_DP | {"method": "separate"}),
    "resume": Check(_resume),
    "bench-2d": Check(partial(_benchmark, "512-resnet18"), (USUAL_WEIGHTS["resnet18"],)),
    "bench-3d": Check(partial(_benchmark, "ct")),
}
