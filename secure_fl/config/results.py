"""The `results` section."""

from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from secure_fl.config.base import ONE_OR_MORE, Section
from secure_fl.config.scope import LONGEST_VALUE, MOST_VALUES, Scope
from secure_fl.config.text import fold, fold_id

if TYPE_CHECKING:
    from secure_fl.config.study import StudyConfig

RUN_ID = r"[0-9]{8}-[0-9]{6}-[0-9a-f]{8}"

Name = Annotated[str, Field(min_length=1, max_length=LONGEST_VALUE)]
_FEW = Field(min_length=1, max_length=MOST_VALUES)


class ResultsConfig(Section):
    """What the sites release together at the end. `results: {}` gives the overall scores alone."""

    subgroups: Annotated[tuple[Name, ...], Field(max_length=8), ONE_OR_MORE] = ()
    """Columns of the sites' manifests, the most important first. Each value gets its own scores."""
    values: dict[str, Annotated[tuple[Name, ...], _FEW]] = Field(default={})
    """For a column, the only values to report. Otherwise the sites agree on the common ones."""
    bands: dict[str, Annotated[tuple[float, ...], _FEW]] = Field(default={})
    """For a column of numbers, where each further band begins, as in `{age: [40, 60]}`."""
    against_alone: bool = False
    """Each site also trains a model alone, and the gain over it is paired by patient."""
    release_model: bool = False
    """Give the coordinator the global model. It needs `global_model: true`."""
    of_run: Annotated[str, Field(min_length=1)] | None = None
    """With `rounds: 0`, the earlier run to report on: its id, or in a simulation its folder."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(map(fold, self.subgroups))) < len(self.subgroups):
            raise ValueError("`subgroups` lists a column twice. Keep one")
        for column in (*self.values, *self.bands):
            if column not in self.subgroups or (column in self.values and column in self.bands):
                raise ValueError(f"list {column!r} in `subgroups`, and in `values` or `bands` once")
            rising = all(low < high for low, high in pairwise(self.bands.get(column, ())))
            if not rising or len(set(map(fold_id, own := self.listed(column)))) < len(own):
                raise ValueError(f"give {column!r} values that differ, or bands that rise")
        return self

    def listed(self, column: str) -> tuple[str, ...]:
        """The values that the study itself gives a column; none if the sites must agree on them."""
        if not (cuts := [f"{cut:g}" for cut in self.bands.get(column, ())]):
            return self.values.get(column, ())
        between = (f"{low} to under {high}" for low, high in pairwise(cuts))
        return (f"under {cuts[0]}", *between, f"{cuts[-1]} and over")


def scope_of(config: "StudyConfig") -> Scope:
    wanted, outputs = config.results or ResultsConfig(), config.outputs
    whole = {"score": True, "hd95": outputs.per_pixel}
    whole |= {"gain": wanted.against_alone, "global": config.global_model}
    pair = ("dice", "hd95") if outputs.per_pixel else ("sensitivity", "specificity")
    by_class = [(name, index) for index in outputs.annotated(None) for name in pair]
    return Scope(
        listed=tuple(map(wanted.listed, wanted.subgroups)),
        measures=(*((name, None) for name in whole if whole[name]), *by_class),
        classes=len(outputs.annotated(None)),
        task=config.task,
        rounds=config.rounds,
        private=bool(config.dp or any(site.dp for site in config.sites)),
        model=wanted.release_model,
    )


def check_results(config: "StudyConfig") -> None:
    """Raise `ValueError` unless the section suits the rest of the study."""
    if not (wanted := config.results):
        if not config.rounds:
            raise ValueError(
                "rounds: with 0 a study only evaluates, and needs `results`. Add `results: {}`"
            )
        return
    exposed = [site.name for site in config.sites if not (site.dp or config.dp)]
    if exposed and scope_of(config).private:
        raise ValueError(
            f"results: are noised at all sites or at none, and {exposed[0]} has no `dp`. Give the "
            "whole study `dp`"
        )
    if wanted.release_model and not config.global_model:
        raise ValueError("results.release_model: needs `global_model: true`. Add that")
    if config.rounds and wanted.of_run:
        raise ValueError("results.of_run: is for a study that trains nothing. Set `rounds: 0`")
    if not config.rounds and (wanted.against_alone or wanted.release_model):
        key = "against_alone" if wanted.against_alone else "release_model"
        raise ValueError(f"results.{key}: needs training, and `rounds` is 0. Remove it")
    if config.surveys and not config.rounds:
        raise ValueError(
            "image_size: is missing, and a study with `rounds: 0` surveys nothing. State the "
            "model's settings, which the survey.json of its run lists"
        )
    if not (config.rounds or wanted.of_run or config.model.weights):
        raise ValueError(
            "rounds: with 0 there is no model to evaluate. Name one in `model.weights`, or an "
            "earlier run in `results.of_run`"
        )
