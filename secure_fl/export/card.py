"""The model card: what a person needs to know before using an exported model."""

from secure_fl import __version__
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.caveats import SENTENCES
from secure_fl.data.intensity import PERCENTILES
from secure_fl.data.phantom import PREFIX
from secure_fl.data.samples import SiteData
from secure_fl.data.scan import by
from secure_fl.export.card_results import Scores, as_text, results_section

_TEMPLATE = """\
# Model card: {site}

A {dims}D {task} model that secure-fl {version} trained for the site `{site}`. It is for research:
it is not a medical device, and it was tested on no other site's patients.

    secure-fl predict THIS_FOLDER IMAGE... --out DIR

## Model

| | |
|---|---|
{outputs}
| Backbone | `{backbone}`{licence} |
| Input | {channels}; {fit} |
| Intensity | {intensity} |
| Training | {training} |
| Data | {data} |

## Results on the test patients

{results}

## Privacy

{privacy}

## Limits

{limits}"""


def _outputs(config: StudyConfig) -> str:
    classes = ", ".join(f"{index} {as_text(name)}" for index, name in enumerate(config.classes))
    regions = "; ".join(
        f"{as_text(name)} is {' and '.join(map(as_text, members))}"
        for name, members in (config.regions or {}).items()
    )
    return f"| Classes | {classes} |" + (f"\n| Regions | {regions} |" if regions else "")


def _channels(config: StudyConfig) -> str:
    names = ", ".join(map(as_text, config.channel_names or ()))
    return f"{config.input_channels} channel(s)" + f": {names}" * bool(names)


def _fit(config: StudyConfig) -> str:
    size, spacing = by(config.image_size), config.preprocessing.spacing
    if not config.preprocessing.patches:
        return f"resized to {size}"
    return f"sliding windows of {size}" + (f" at {by(spacing)} mm" if spacing else "")


def _intensity(config: StudyConfig) -> str:
    windows = config.preprocessing.windows
    rules = [_scaling(config, window) for window in windows]
    if len(rules) == 1:
        return rules[0]
    return "; ".join(f"channel {number}: {rule}" for number, rule in enumerate(rules, 1))


def _scaling(config: StudyConfig, window: tuple[float, float] | None) -> str:
    if window:
        return f"{window[0]:g} to {window[1]:g} becomes 0 to 1"
    rule = "each image's percentiles {} to {} become 0 to 1".format(*PERCENTILES)
    plain = config.preprocessing.intensity == "auto" and len(config.image_size) == 2
    return f"8-bit images are divided by 255; otherwise {rule}" if plain else rule


def _privacy(config: StudyConfig, site: SiteConfig, epsilon: float | None) -> str:
    if not site.trains:
        return (
            "This site only tested: none of its patients shaped the weights. They may reveal "
            "information about the patients of any site that trained without differential privacy."
        )
    dp = config.dp_at(site.name)
    if dp is None:
        return (
            "This site trained without differential privacy. The weights may reveal information "
            "about its training patients, and about those of any other site that did the same."
        )
    spent = f"and had spent epsilon {epsilon:.2f}" if epsilon is not None else "and a budget"
    return (
        f"This site trained with patient-level differential privacy at delta {dp.delta:g}, {spent} "
        f"(the study allowed epsilon {dp.epsilon:g}). That covers its training patients. It does "
        "not cover validation and test patients, or the results and counts on this card."
    )


def _limits(config: StudyConfig, site: SiteConfig, data: SiteData) -> str:
    outputs = config.outputs
    unscored = sorted(set(outputs.annotated(None)) - set(outputs.annotated(site.annotates)))
    unlabelled = ", ".join(as_text(outputs.names[index]) for index in unscored)
    limits = {
        "The model is tailored to this site.": site.trains and not unscored,
        "Measure it again before using it on another scanner, protocol or population.": True,
        "Few test patients make for wide and unreliable intervals.": site.tests,
        f"Learnt only from other sites, and not tested here: {unlabelled}.": unscored,
        **dict.fromkeys((SENTENCES[caveat] for caveat in data.caveats), True),
        "The images were synthetic, so the results say nothing about real ones.": (
            site.data.startswith(PREFIX)
        ),
        f"The site simulated the shift `{site.shift}`, which `predict` applies too.": site.shift,
        "The site simulated a fault. Do not use this model.": site.fault,
    }
    return "".join(f"- {text}\n" for text, applies in limits.items() if applies)


def model_card(
    config: StudyConfig,
    site: SiteConfig,
    data: SiteData,
    evaluation: Scores,
    epsilon: float | None,
) -> str:
    """Markdown. It holds counts and scores, but no file name or patient id."""
    train, val, test = (len(split.patients) for split in (data.train, data.val, data.test))
    pretrained = config.model.backbone not in ("unet", "segresnet") or config.model.weights
    return _TEMPLATE.format(
        site=site.name,
        dims=len(config.image_size),
        task=config.task,
        version=__version__,
        outputs=_outputs(config),
        backbone=config.model.backbone,
        licence="; any pretrained weights in it keep their own licence" if pretrained else "",
        channels=_channels(config),
        fit=_fit(config),
        intensity=_intensity(config),
        training=f"{len(config.sites)} site(s), up to {config.rounds} rounds, merge "
        f"`{config.merge}`, screening `{config.screening}`",
        data=f"{train} training, {val} validation and {test} test patients at this site"
        + ("" if data.identified else "; it had no patient ids, so file names stood in"),
        results=results_section(
            evaluation, data.identified and "doubtful_patient_ids" not in data.caveats
        ),
        privacy=_privacy(config, site, epsilon),
        limits=_limits(config, site, data),
    )
