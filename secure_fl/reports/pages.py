"""Self-contained pages. Whatever a template is given is escaped, unless it is a chart."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from secure_fl import __version__
from secure_fl.audit import words
from secure_fl.audit.incidents import together
from secure_fl.audit.result import Finding
from secure_fl.config.about import AboutConfig
from secure_fl.files.atomic import write_atomically
from secure_fl.reports import charts, grid

_LETTERS_A_LINE = 100
_ABOUT = {
    "title": "Title",
    "purpose": "Purpose",
    "investigator": "Investigator",
    "ethics_approval": "Ethics approval",
    "coordinator": "Coordinator",
    "coordinator_location": "Coordinator's location",
    "retention": "Retention",
}


def write_page(path: Path, **context: object) -> None:
    """Fill the template that has the same name as `path`."""
    write_atomically(path, report_environment().get_template(path.name).render(context).encode())


@cache
def report_environment() -> Environment:
    """The reports' templates and filters. The console adds its own to them."""
    environment = Environment(
        loader=PackageLoader("secure_fl.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    environment.filters.update(
        about_missing=_about_missing,
        about_rows=_about_rows,
        code_spans=_code_spans,
        at_most=words.at_most,
        count=words.count,
        fitting=_fitting,
        listed=words.listed,
        rounds=words.rounds,
        size=words.size,
        small=words.small,
        together=together,
        when=_when,
    )
    environment.globals.update(charts=charts, grid=grid, release=__version__)
    return environment


def _as_text(value: object) -> object:
    return (
        words.visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value
    )


def _code_spans(text: str) -> Markup:
    """Escape a sentence, and set what it has between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(words.visible(text)))))


def _about_rows(about: AboutConfig) -> dict[str, str]:
    return {title: text for key, title in _ABOUT.items() if (text := getattr(about, key))}


def _about_missing(about: AboutConfig) -> list[str]:
    return [_ABOUT[key].lower() for key, text in about if not text]


def _fitting(findings: Sequence[Finding], lines: float) -> int:
    """How many of the first findings a page has room for, in so many lines."""
    for number, finding in enumerate(findings):
        lines -= 1.5 + len(finding.text) // _LETTERS_A_LINE
        if lines < 0:
            return number
    return len(findings)


def _when(time: str) -> str:
    moment = datetime.fromisoformat(time).astimezone(UTC)
    return f"{moment.day} {moment:%b %Y, %H:%M} UTC"
