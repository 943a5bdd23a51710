"""What a round will cost a site, worked out from one trial step and the size of its data."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from rich.filesize import decimal

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.survey import Survey
from secure_fl.federation.lines import count, duration

_FORWARD_SHARE = 1 / 3
"""The share of a step that is its forward pass."""
_STATES_ON_DISK = 3
"""The checkpoint, the stored update, and the copy that replaces one of them."""


@dataclass(frozen=True)
class StepCost:
    """What the trial measured. Sizes are in bytes."""

    device: str
    steps_for: Callable[[int], int]
    """The steps of a round without DP, by the number of training images."""
    most_validated: int
    seconds: float
    peak_memory: int
    device_memory: int
    shared_parameters: int
    state_size: int
    model_size: int


@dataclass(frozen=True)
class Estimate:
    """One site's needs on the machine that ran `check`. Sizes are in bytes."""

    device: str
    steps: int
    seconds: float
    """A round's training and validation, without encryption and transfers."""
    memory: int
    device_memory: int
    """On a CUDA device, else 0."""
    run_disk: int
    cache_disk: int

    def __str__(self) -> str:
        on_gpu = f" and {decimal(self.device_memory)} on the GPU" * bool(self.device_memory)
        return (
            f"{duration(max(1, self.seconds))} a round ({count(self.steps, 'step')} on "
            f"{self.device}); {decimal(self.memory)} of memory{on_gpu}; on disk "
            f"{decimal(self.run_disk)} for the run and {decimal(self.cache_disk)} of images"
        )


def _batches_a_step(config: StudyConfig, site: SiteConfig, survey: Survey) -> float:
    """Under DP a step takes a share of the patients, in as many batches as that needs."""
    if not (dp := config.dp_at(site.name)):
        return 1
    each = Counter(entry.key for entry in survey.entries if survey.sides[entry.key] == "train")
    drawn = dp.sample_rate * sum(min(images, dp.images_per_patient) for images in each.values())
    return max(1, drawn / config.training.batch_size)


def estimate(config: StudyConfig, site: SiteConfig, survey: Survey, cost: StepCost) -> Estimate:
    images = Counter(survey.sides[entry.key] for entry in survey.entries)
    dp, cohorts = config.dp_at(site.name), len(config.summed_cohorts)
    steps = dp.steps if dp else cost.steps_for(images["train"])
    seen = 0 if dp else min(images["val"], cost.most_validated)
    # It validates after training, for each sum that it screens, and after merging.
    validations = (cohorts + 2) * math.ceil(seen / config.training.batch_size)
    batches = steps * _batches_a_step(config, site, survey) + _FORWARD_SHARE * validations
    features = config.training.cache_megabytes * 2**20
    # Each sum is held as it came and as a model, and so is the site's own update.
    exchange = 2 * 4 * cost.shared_parameters * (cohorts + 1)
    on_gpu = bool(cost.device_memory)
    return Estimate(
        cost.device,
        steps,
        batches * cost.seconds,
        cost.peak_memory + exchange + features * (not on_gpu),
        cost.device_memory + features * on_gpu,
        # A model's folder holds its weights twice.
        _STATES_ON_DISK * cost.state_size + 2 * cost.model_size * (1 + config.global_model),
        sum(entry.size for entry in survey.entries),
    )
