"""Real training steps on made-up images, by which `check` foresees failures and costs."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch

from secure_fl.config.alone import without_dp
from secure_fl.config.job_limits import beyond_any_limit
from secure_fl.config.limits import refuse
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.cases import Concerns
from secure_fl.data.samples import SiteData, Split
from secure_fl.data.site import load_site
from secure_fl.device_errors import is_out_of_memory
from secure_fl.errors import SecureFLError
from secure_fl.jobs.device import choose_device
from secure_fl.jobs.estimate import StepCost
from secure_fl.memory import peak_memory
from secure_fl.models.build import build_network
from secure_fl.training.learner import Learner
from secure_fl.training.optimiser import steps_a_round
from secure_fl.training.private import trial_privacy
from secure_fl.training.validate import MOST_IMAGES


def _phantoms(config: StudyConfig, site: SiteConfig) -> SiteData:
    """Draw three phantoms, and repeat the one for training until it fills a batch."""
    # The network sees `image_size` whatever the spacing, which could make a phantom huge.
    update = {"preprocessing": config.preprocessing.model_copy(update={"spacing": None})}
    data = load_site(
        config.model_copy(update=update), SiteConfig(name=site.name, data="phantom:0:3")
    )
    count = config.training.batch_size
    train = Split([data.train.samples[0]] * count, tuple((index,) for index in range(count)))
    return replace(data, train=train)


def _one_step(config: StudyConfig, site: SiteConfig) -> StudyConfig:
    """Return the study with rounds of one step, in which under DP every patient takes part."""
    update: dict[str, object] = {
        "training": config.training.model_copy(update={"steps": 1, "epochs": None}),
        # The second is timed.
        "rounds": max(2, config.rounds),
    }
    if dp := config.dp_at(site.name):
        refuse(beyond_any_limit(config))
        # `check` judges delta against the site's own number of patients.
        own = {"steps": 1, "sample_rate": 1.0, "delta": min(dp.delta, 1e-5)}
        private = site.model_copy(update={"dp": dp.model_copy(update=own)})
        update["sites"] = tuple(private if each is site else each for each in config.sites)
    return config.model_copy(update=update)


def _cost(study: StudyConfig, learner: Learner, device: str) -> StepCost:
    """Time another step, now that the first has loaded kernels and made the optimiser's state."""
    began = time.perf_counter()
    learner.trainer.fit(2)
    next(learner.network.parameters()).sum().item()  # Waits for the device.
    seconds, network = time.perf_counter() - began, learner.network
    return StepCost(
        device=device,
        steps_for=partial(steps_a_round, study.training, network=network),
        most_validated=MOST_IMAGES,
        seconds=seconds,
        state_size=sum(array.nbytes for array in learner.state().arrays.values()),
        model_size=sum(tensor.nbytes for tensor in network.state_dict().values()),
        peak_memory=peak_memory(),
        device_memory=torch.cuda.max_memory_reserved() if device == "cuda" else 0,
        shared_parameters=learner.shared_parameters,
    )


def _take_step(
    study: StudyConfig, site: SiteConfig, device: str, concerns: Concerns
) -> StepCost | None:
    data, config = _phantoms(study, site), _one_step(study, site)
    site = config.site(site.name)
    with ExitStack() as stack:
        privacy = trial_privacy(config, site, data, stack)
        learner = Learner(config, site, data, device=device, privacy=privacy)
        concerns.warnings += learner.warnings
        rollback = learner.train(1).rollback
        cost = _cost(study, learner, device) if site.trains else None
    if privacy and site.trains:
        _try_in_house(study, site, concerns)
    if rollback == "non_finite":
        concerns.problems.append(
            "model: one training step gives NaN or infinite values. Check the model, the loss and "
            "the transforms, or lower `training.learning_rate`"
        )
    elif rollback == "out_of_range":
        concerns.warnings.append(
            "one training step moves weights past `quantisation.weights`, and such a round is "
            "undone. Lower `training.learning_rate`"
        )
    return cost


def _try_in_house(config: StudyConfig, site: SiteConfig, concerns: Concerns) -> None:
    """Build the site's own network, which fetches its weights while that is allowed."""
    try:
        build_network(without_dp(config, site))
    except SecureFLError as error:
        concerns.warnings.append(f"the site will get no in-house/ model. {error}")


def try_training(config: StudyConfig, site: SiteConfig, concerns: Concerns) -> StepCost | None:
    """Take two steps as `site` would: on its device, at the study's batch size, under its DP.

    No patient's image is used, and the ledger is thrown away.
    """
    device = "cpu"
    try:
        wanted = config.resources_at(site.name).wanted_device
        device = choose_device(wanted, concerns.warnings.append)
    except SecureFLError as error:
        # The step is still taken, so that one pass finds the model's problems too.
        concerns.problems.append(str(error))
    try:
        return _take_step(config, site, device, concerns)
    except Exception as error:  # A study's own model, loss and transforms may raise anything.
        step = f"a training step on `{device}` with {config.training.batch_size} image(s)"
        if is_out_of_memory(error):
            text = f"{step} runs out of memory. Lower `training.batch_size` or `image_size`"
        elif isinstance(error, SecureFLError):
            text = str(error)
        else:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            text = f"{step} fails ({cause}). Correct the model, or `training`"
        concerns.problems.append(text)
    return None
