"""Fills the console's templates. As in the reports, whatever they are given is escaped."""

from functools import cache, lru_cache

from jinja2 import ChoiceLoader, Environment, PackageLoader
from markupsafe import Markup

from secure_fl.console import words
from secure_fl.reports import charts
from secure_fl.reports.pages import report_environment


def render(template: str, **context: object) -> str:
    return _environment().get_template(template).render(context)


@cache
def _environment() -> Environment:
    loaders = [PackageLoader("secure_fl.console"), PackageLoader("secure_fl.reports")]
    environment = report_environment().overlay(loader=ChoiceLoader(loaders))
    environment.filters = environment.filters | {
        "curve": _curve,
        "from_now": words.from_now,
        "setting": words.setting,
        "moment": words.moment,
        "roughly": words.roughly,
        "sentence": words.sentence,
        "title_of": words.title_of,
    }
    return environment


@lru_cache(maxsize=64)
def _curve(points: tuple[tuple[float, float], ...], label: str) -> Markup:
    return charts.by_round({label: points}, label, width=400)
