"""The model card's section on test results."""

import html
import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from secure_fl.config.text import visible

Figures = Mapping[str, Any]

_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "images": "Images",
    "present": "Present",
    "absent": "Absent",
    "dice": "Dice",
    "hd95": "HD95",
    "recall": "Recall",
    "auc": "AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Precision",
    "missed": "Missed",
    "false_alarm": "False alarms",
    "lesions": "Lesions",
    "lesions_found": "Lesions found",
    "false_lesions": "False lesions",
}
_MARKUP = re.compile(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])")
_NEVER_ESCAPED = {ord(sign): f"&#{ord(sign)};" for sign in "~$"}


class Scores(Protocol):
    """What the card needs of an evaluation."""

    def summary(self) -> dict[str, Any]: ...

    def by_class(self) -> dict[str, dict[str, Any]]: ...


def as_text(name: str) -> str:
    """A user's words in a form that Markdown shows as they are, in a table's cell too."""
    one_line = html.escape(visible(" ".join(name.split())), quote=False)
    return _MARKUP.sub(r"\\\g<0>", one_line).translate(_NEVER_ESCAPED)


def results_section(scores: Scores | None, identified: bool) -> str:
    if scores is None:
        return (
            "**This model has not been tested: its test failed, or has not ended.** Resume the "
            "study, or run `secure-fl evaluate`."
        )
    summary, classes = scores.summary(), scores.by_class()
    if not summary:
        return "This site only trained, so the model has not been tested."
    columns = [name for name in _TITLES if name in next(iter(classes.values()))]
    titles = _TITLES | {"hd95": f"HD95 ({summary.get('hd95_unit')})"}
    overall = [
        f"{title} {_figure(summary, name)}."
        for name, title in _TITLES.items()
        if name in summary and name not in columns
    ]
    extra = summary.get("extra", {})
    overall += [f"{as_text(name)} {_figure(extra, name)}." for name in extra]
    rows = [(as_text(name), figures) for name, figures in classes.items()] + [("**mean**", summary)]
    table = [
        _row(["Class", *(titles[name] for name in columns)]),
        "|---" * (len(columns) + 1) + "|",
        *(_row([label, *(_figure(figures, name) for name in columns)]) for label, figures in rows),
    ]
    unseen = "patients" if identified else "images, but may have seen others of the same patients"
    paragraphs = (
        f"Brackets hold 95% intervals. Training and screening never saw these {unseen}.",
        " ".join(overall),
        "\n".join(table),
    )
    return "\n\n".join(filter(None, paragraphs))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _figure(figures: Figures, name: str) -> str:
    value = figures.get(name, "")
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    digits = 1 if name == "hd95" else 3
    interval = figures.get(f"{name}_interval")
    bounds = f" [{interval[0]:.{digits}f}, {interval[1]:.{digits}f}]" if interval else ""
    return f"{value:.{digits}f}{bounds}"
