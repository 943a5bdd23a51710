"""Writing a model's folder so that it appears whole or not at all."""

import shutil
from pathlib import Path

from secure_fl.data.samples import SiteData


def files_an_image(data: SiteData) -> int:
    return min((origin.files for origin in data.test.origins or data.train.origins), default=1)


def new_draft(folder: Path) -> Path:
    draft = folder / ".model.draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def swap(draft: Path, target: Path) -> None:
    old = target.with_name(".model.old")
    shutil.rmtree(old, ignore_errors=True)
    if target.exists():
        target.rename(old)
    draft.rename(target)
    shutil.rmtree(old, ignore_errors=True)
