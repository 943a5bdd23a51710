"""What a study's epsilon is likely to cost in accuracy, said before any site spends it."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from secure_fl.config.joint import obstacle
from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.files.records import Record
from secure_fl.privacy.totals import total_noise

# Training patients over the noise of the whole study, and the share of the Dice without noise that
# the default model keeps there. docs/results.md says how they were measured.
_STRENGTHS = (13.0, 35.0, 81.0)
_KEPT = (0.36, 0.71, 0.86)
_SHOWN = (0.5, 0.75, 0.85)
_LEARNS = 0.5


class Forecast(Record):
    """A rough guide. It was measured with the default model for DP, on one set of images."""

    needed: tuple[tuple[float, int], ...]
    """For some shares of the accuracy without noise, the training patients that keep it."""
    patients: int | None
    """The training patients of all sites together, if they are known."""
    kept: float | None

    @property
    def sentence(self) -> str:
        needed = ", ".join(f"{patients:,} for {share:.0%}" for share, patients in self.needed)
        guide = f"To keep a share of it takes about so many training patients: {needed}."
        if self.kept is None:
            return f"Noise costs some of the accuracy that a model has without it. {guide}"
        about = "about" if self.kept > _KEPT[0] else "at most about"
        about = "at least" if self.kept >= _SHOWN[-1] else about
        return (
            f"With about {self.patients:,} training patients, the default model for DP is likely "
            f"to keep {about} {self.kept:.0%} of the accuracy that it has without noise. {guide}"
        )


def forecast(config: StudyConfig, patients: int | None) -> Forecast | None:
    """None unless every site that trains has DP."""
    settings = [config.dp_at(site.name) for site in config.sites if site.trains]
    if not (config.rounds and settings and all(settings) and (dp := settings[0])):
        return None
    strength = dp.sample_rate * math.sqrt(dp.steps * config.rounds)
    strength /= total_noise(config, "gradients")
    scale = np.log(_STRENGTHS)
    needed = (
        (share, _rounded(math.exp(np.interp(share, _KEPT, scale)) / strength)) for share in _SHOWN
    )
    kept = float(np.interp(math.log(patients * strength), scale, _KEPT)) if patients else None
    return Forecast(needed=tuple(needed), patients=patients, kept=kept and int(20 * kept) / 20)


def forecast_warnings(config: StudyConfig, result: Forecast | None) -> Iterator[tuple[str, str]]:
    if result and result.kept is not None and result.kept < _LEARNS:
        share = ", use `dp.noise: shared`" * (not config.shares_noise and len(config.sites) > 2)
        yield (
            "cannot_learn",
            f"At this epsilon the noise is likely to drown about {result.patients:,} training "
            f"patients, and the budget would be spent for nothing. It needs at least "
            f"{result.needed[0][1]:,}. Add sites{share}, or raise `dp.epsilon`.",
        )
    private = config.merge_rule.uploads and any(map(config.dp_at, config.site_names))
    if private and (cause := obstacle(config)):
        yield (
            "separate_steps",
            f"The sites take their DP steps separately, since {cause}. The noise of a small site "
            "then costs all the others far more accuracy than under joint steps.",
        )


def count_patients(config: StudyConfig) -> int | None:
    """About how many patients will train. None unless every site's data is on this machine."""
    # Imported here: the readers of images are slow to load.
    from secure_fl.data.cases import Concerns
    from secure_fl.data.layouts.roles import deal_by_role
    from secure_fl.data.layouts.split import KeptSplit
    from secure_fl.data.survey import select

    sites, total = [site for site in config.sites if site.trains], 0
    with contextlib.suppress(InputError, OSError):
        if not all(site.is_phantom or Path(site.data).exists() for site in sites):
            return None
        for site in sites:
            patients = select(config, site, KeptSplit(), Concerns()).patients
            sides = deal_by_role(config, site, patients, KeptSplit(), Concerns())
            total += list(sides.values()).count("train")
        return _rounded(total) if total else None
    return None


def _rounded(count: float) -> int:
    return max(1, round(float(f"{count:.2g}")))
