"""Using an exported model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from secure_fl.api.arguments import Overrides, StrPath, as_path


def predict(
    model: StrPath,
    *images: StrPath,
    out: StrPath,
    device: str = "auto",
    overwrite: bool = False,
    dicom: Literal["seg", "capture"] | None = None,
    trust_code: bool = False,
) -> list[Path]:
    """Apply an exported model to files or folders of images; return the files written."""
    from secure_fl.export.predict import load_model

    loaded, files = load_model(as_path(model), device, trust_code=trust_code), map(as_path, images)
    return loaded.predict_files(files, as_path(out), overwrite=overwrite, dicom=dicom)


def evaluate(
    model: StrPath,
    data: StrPath,
    *,
    out: StrPath,
    settings: Overrides | None = None,
    device: str = "auto",
    overwrite: bool = False,
    trust_code: bool = False,
    progress: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Score an exported model on every case in `data`; return the summary of evaluation.json.

    `settings` are those of a site, such as `label_map`. `progress` is given the data's warnings,
    which are otherwise logged.
    """
    from secure_fl.export.inputs import warn
    from secure_fl.jobs.outside import evaluate_exported

    return evaluate_exported(
        as_path(model),
        as_path(data),
        as_path(out),
        settings=settings or {},
        device=device,
        overwrite=overwrite,
        trust_code=trust_code,
        warn=progress or warn,
    ).summary()


def export_model(
    model: StrPath,
    *,
    out: StrPath,
    format: Literal["onnx", "bundle"] = "onnx",
    trust_code: bool = False,
) -> Path:
    """Write a model so that it runs without secure-fl, to a new or empty folder; return that."""
    from secure_fl.export.convert import convert

    convert(as_path(model), format, as_path(out), trust_code=trust_code)
    return as_path(out)
