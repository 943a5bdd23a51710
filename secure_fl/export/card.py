"""The model card: what a person needs to know before using an exported model."""

from typing import Any, Protocol

from secure_fl import __version__
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.phantom import PREFIX
from secure_fl.data.prepare import PERCENTILES
from secure_fl.data.samples import SiteData
from secure_fl.data.scan import by


class Scores(Protocol):
    """What the card needs of an evaluation."""

    def summary(self) -> dict[str, Any]: ...

    def by_class(self) -> dict[str, dict[str, Any]]: ...


_TEMPLATE = """\
# Model card: {site}

A {dims}D {task} model that secure-fl {version} trained for the site `{site}`. It is for research:
it is not a medical device, and it was tested only on this site's patients.

    secure-fl predict THIS_FOLDER IMAGE... --out DIR

## Model

| | |
|---|---|
| Classes | {classes} |
| Backbone | `{backbone}`{licence} |
| Input | {channels} channel(s); {fit} |
| Intensity | {intensity} |
| Training | {training} |
| Data | {data} |

## Results on the test patients

Brackets hold 95% intervals. Training and screening never saw these patients.

{results}

## Privacy

{privacy}

## Limits

- The model is tailored to this site. Measure it again before using it on another scanner,
  protocol or population.
- Few test patients make for wide and unreliable intervals.
{limits}"""


def _figure(scores: dict[str, Any], name: str, digits: int = 3) -> str:
    if scores.get(name) is None:
        return "-"
    interval = scores[f"{name}_interval"]
    bounds = f" [{interval[0]:.{digits}f}, {interval[1]:.{digits}f}]" if interval else ""
    return f"{scores[name]:.{digits}f}{bounds}"


def _results(evaluation: Scores) -> str:
    summary, classes = evaluation.summary(), evaluation.by_class()
    if "dice" in summary:
        head = f"| Class | Dice | HD95 ({summary['hd95_unit']}) | Missed | False alarms |\n"
        rows = [
            f"| {name} | {_figure(s, 'dice')} | {_figure(s, 'hd95', 1)} "
            f"| {s.get('missed', '')} | {s.get('false_alarm', '')} |"
            for name, s in [*classes.items(), ("**mean**", summary)]
        ]
        return head + "|---|---|---|---|---|\n" + "\n".join(rows)
    head = (
        f"Accuracy {_figure(summary, 'accuracy')}, balanced accuracy "
        f"{_figure(summary, 'balanced_accuracy')}, AUC {_figure(summary, 'auc')}.\n\n"
        "| Class | Images | Recall | AUC |\n|---|---|---|---|\n"
    )
    return head + "\n".join(
        f"| {name} | {s['images']} | {_figure(s, 'recall')} | {_figure(s, 'auc')} |"
        for name, s in classes.items()
    )


def _fit(config: StudyConfig) -> str:
    size, spacing = by(config.image_size), config.preprocessing.spacing
    if not config.preprocessing.patches:
        return f"resized to {size}"
    return f"sliding windows of {size}" + (f" at {by(spacing)} mm" if spacing else "")


def _intensity(config: StudyConfig) -> str:
    if window := config.preprocessing.window:
        return f"{window[0]:g} to {window[1]:g} becomes 0 to 1"
    rule = "each image's percentiles {} to {} become 0 to 1".format(*PERCENTILES)
    plain = config.preprocessing.intensity == "auto" and len(config.image_size) == 2
    return f"8-bit images are divided by 255; otherwise {rule}" if plain else rule


def _privacy(config: StudyConfig, site: SiteConfig, epsilon: float | None) -> str:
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


def _limits(site: SiteConfig) -> str:
    limits = {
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
        classes=", ".join(f"{index} {name}" for index, name in enumerate(config.classes)),
        backbone=config.model.backbone,
        licence="; any pretrained weights in it keep their own licence" if pretrained else "",
        channels=config.input_channels,
        fit=_fit(config),
        intensity=_intensity(config),
        training=f"{len(config.sites)} site(s), up to {config.rounds} rounds, merge "
        f"`{config.merge}`, screening `{config.screening}`",
        data=f"{train} training, {val} validation and {test} test patients at this site"
        + ("" if data.identified else "; it had no patient ids, so file names stood in"),
        results=_results(evaluation),
        privacy=_privacy(config, site, epsilon),
        limits=_limits(site),
    )
