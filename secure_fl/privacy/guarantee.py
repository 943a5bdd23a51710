"""What a study's settings mean for its privacy, for the plan and the audit. Needs no torch."""

import math
from collections import Counter

from secure_fl.config.cohorts import SMALLEST_HIDING_COHORT
from secure_fl.config.study import StudyConfig

# Below this, squares that underflow in single precision can hide more than the clipping margin.
_SMALLEST_CLIP_OF_0_1_0 = 1e-12
_FEW_IMAGES = 16
_NARROW_RANGE = 1.0


def voided(config: StudyConfig, site: str) -> str | None:
    """Say why a stored run's DP guarantee did not hold at `site`, if it did not.

    Only release 0.1.0 accepted such settings, so they show that it made the run.
    """
    dp = config.dp_at(site)
    if dp is None or dp.clip_norm >= _SMALLEST_CLIP_OF_0_1_0:
        return None
    return (
        f"The privacy guarantee did not hold at {site}. With a clipping norm as small as "
        f"{dp.clip_norm:g}, release 0.1.0 left small gradients unclipped, so the noise did not "
        "cover them. The other sites may have been able to rebuild its training images."
    )


def shared_noise_terms(colluders: int, alone: float) -> str:
    """What to say beside an epsilon that rests on other sites' noise."""
    few = "one other site works" if colluders == 1 else f"{colluders} other sites work together"
    worst = math.ceil(100 * alone) / 100
    return (
        f"The sites share the noise, so that holds while at most {few} against a site, with or "
        f"without the coordinator. If all the others do, epsilon is {worst:g}."
    )


def weak_hiding(config: StudyConfig) -> list[str]:
    """List the allowed settings that make a sum tell more than its cohort's size suggests."""
    if not config.merge_rule.uploads or len(config.sites) == 1:
        return []
    warnings, training = [], config.training
    bare = any(not (site.dp or config.dp) for site in config.sites if site.trains)
    # A fraction of a pass over a site's images may be a single step.
    steps = training.steps or (1 if training.epochs and training.epochs < 1 else None)
    if bare and steps and (images := steps * training.batch_size) <= _FEW_IMAGES:
        warnings.append(
            f"A round {'trains' if training.steps else 'may train'} on only {images} images. "
            "Without differential privacy, other sites may be able to rebuild so few from a sum."
        )
    if bare and (config.model.arguments or config.model.frozen):
        warnings.append(
            "The study shapes its own network, with `model.arguments` or `model.frozen`. Without "
            "differential privacy, a network can be shaped so that its update holds readable "
            "training images. Have someone review those settings."
        )
    if bare and config.quantisation.weights < _NARROW_RANGE:
        warnings.append(
            f"`quantisation.weights` is only {config.quantisation.weights:g}. A site whose weights "
            "move further undoes its round and uploads a model that its peers can predict, which "
            "does not hide its cohort-mates."
        )
    if any(site.part or site.ignore_values for site in config.sites if site.trains):
        warnings.append(
            "Some sites leave patients or labels out, with `part` or `ignore_values`. A site that "
            "is left with very few hides its cohort-mates poorly."
        )
    if exposed := _lone_annotators(config):
        warnings.append(
            f"With `annotates`, some outputs are labelled by {', '.join(exposed)} and by fewer "
            "than two cohort-mates. A site that lacks the labels leaves those outputs' last-layer "
            "weights as they are, so without differential privacy the sum does not hide that part "
            "of an update."
        )
    return warnings


def _lone_annotators(config: StudyConfig) -> list[str]:
    """List the sites without DP that train an output which too few of their mates train."""
    outputs, exposed = config.outputs, []
    # Under a softmax, every label moves the weights of every output.
    for cohort in () if outputs.exclusive else config.summed_cohorts:
        own = {name: outputs.annotated(config.site(name).annotates) for name in cohort}
        sites = Counter(index for indices in own.values() for index in indices)
        enough = min(len(cohort), SMALLEST_HIDING_COHORT)
        exposed += [
            name
            for name in cohort
            if not config.dp_at(name) and any(sites[index] < enough for index in own[name])
        ]
    return exposed
