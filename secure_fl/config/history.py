"""A model's history: each study behind its weights, its rounds, and what protected its patients.

A history comes from strangers, so it has no free text: only numbers, fixed words and site names.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

from pydantic import Field

from secure_fl.config.agreed import SiteName
from secure_fl.config.base import Positive
from secure_fl.config.dp import DpConfig
from secure_fl.config.model import BACKBONES, ModelConfig
from secure_fl.config.study import StudyConfig
from secure_fl.config.trust import needs_trust
from secure_fl.files.records import Record

USUAL_WEIGHTS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "dinov2": "facebook/dinov2-small",
    "probe": "facebook/dinov2-small",
    "sam": "facebook/sam-vit-base",
}
"""The public weights that a backbone starts from by default. None comes from a site's data."""

Cause = Literal["operator", "budget", "absence"]
CAUSES: dict[Cause, str] = {
    "operator": "the site's operator ended the run with `secure-fl finish`",
    "budget": "the site's privacy budget was spent",
    "absence": "the site was absent from the later rounds",
}
LABELS_DISAGREE = "labels_disagree"
WARNINGS = {
    LABELS_DISAGREE: "The site found that its labels, or the weights that it sent, disagree with "
    "its peers' (`labels_disagree`). Do not rely on its model or its scores.",
    "untrained": "The model is untrained: it holds nothing from any round of the study.",
    "ended_early": "The model's training ended before the study's last round.",
}
START_NOT_COVERED = "Neither is the training of the model that the study starts from."

_Number = Annotated[int, Field(ge=0, lt=2**53)]


def warning_codes(last: int, planned: int) -> tuple[str, ...]:
    """The keys of `WARNINGS` for a model whose last round was `last`."""
    return ("untrained",) if planned and not last else ("ended_early",) * (last < planned)


class Rounds(Record):
    planned: _Number
    last: _Number
    trained: _Number | None
    """Rounds that the site trained and did not undo. None in a global model, as is `merged`."""
    merged: _Number | None
    """Rounds in which it merged at least one sum."""
    kept: _Number | None
    """The round that the weights are from, under `keep: best`."""
    ended_early_by: Cause | None

    @property
    def counts(self) -> str:
        last = f"last round {self.last} of {self.planned} planned"
        if self.trained is None:
            return last
        return f"{last}; this site trained in {self.trained} and merged a sum in {self.merged}"

    @property
    def warning(self) -> str | None:
        why = f", because {CAUSES[self.ended_early_by]}" if self.ended_early_by else ""
        if not self.last or self.trained == self.merged == 0:
            return WARNINGS["untrained"]
        early = f"Training ended early, after round {self.last} of {self.planned}{why}."
        return early if self.last < self.planned else None


class Guarantee(Record):
    epsilon: Positive
    """The study's budget. The site spent no more."""
    delta: Annotated[float, Field(gt=0, lt=1)]
    each_image_is_a_patient: bool
    colluders: Annotated[int, Field(ge=1, le=1024)] | None = None
    """With shared noise, epsilon held if at most this many sites worked against another."""

    @classmethod
    def of(cls, dp: DpConfig) -> "Guarantee":
        fields = dp.model_dump(include=set(cls.model_fields))
        colluders = dp.colluders if dp.noise == "shared" else None
        return cls.model_validate(fields | {"colluders": colluders})


class Protection(Record):
    sites: tuple[SiteName, ...]
    dp: Guarantee | None


class PastStudy(Record):
    study: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """The study's hash."""
    protection: tuple[Protection, ...]
    dp_required: bool
    """Whether every site had to use DP, even one that left and is not in `protection`."""
    rounds: Rounds
    findings: tuple[Literal["labels_disagree"], ...] = ()
    """What the site that made the model had found wrong with its own part."""

    @property
    def warnings(self) -> list[str]:
        return [*(WARNINGS[code] for code in self.findings), *filter(None, [self.rounds.warning])]

    @property
    def without_dp(self) -> list[str]:
        return [site for each in self.protection if not each.dp for site in each.sites]


class History(Record):
    origin: Literal["random", "public", "unknown"]
    """What the weights were before the first study. `public` means `USUAL_WEIGHTS`."""
    studies: tuple[PastStudy, ...]
    """Oldest first."""

    def then(self, study: PastStudy) -> "History":
        return History(origin=self.origin, studies=(*self.studies, study))

    @property
    def not_covered(self) -> str | None:
        """What to say beside the epsilon of a study that starts from a model with this history."""
        gaps = []
        if self.origin == "unknown":
            gaps.append("Its history is unknown, so it may have been trained without privacy.")
        if bare := dict.fromkeys(site for each in self.studies for site in each.without_dp):
            gaps.append(f"It was trained without differential privacy at {_some(list(bare))}.")
        elif not all(each.dp_required for each in self.studies):
            gaps.append("A site that left an earlier study may have trained it without privacy.")
        start = "The study's epsilon does not cover the model that it starts from."
        if gaps:
            return (
                f"{start} {' '.join(gaps)} Nothing limits what the weights reveal about a patient "
                "of that training, even one who is also in this study."
            )
        if not self.studies:
            return None
        largest = [
            max((each.dp.epsilon for each in study.protection if each.dp), default=0)
            for study in self.studies
        ]
        shared = any(p.dp and p.dp.colluders for each in self.studies for p in each.protection)
        return (
            f"{start} That model was trained with differential privacy. For a patient who was in "
            f"its training too, add up to {sum(largest):g} to this study's epsilon."
            + " Its sites shared their noise, so that assumes that few of them colluded."
            * shared
        )


UNKNOWN = History(origin="unknown", studies=())


def history_by_name(model: ModelConfig) -> History:
    """What the `model` section alone shows of the starting weights. It reads no file."""
    if model.backbone in USUAL_WEIGHTS and model.weights in (None, USUAL_WEIGHTS[model.backbone]):
        return History(origin="public", studies=())
    # A factory may load any weights by itself.
    loads = model.backbone not in BACKBONES and (
        needs_trust(model.backbone, model.arguments) or model.arguments.get("pretrained")
    )
    return UNKNOWN if model.weights or loads else History(origin="random", studies=())


def past_study(versions: Sequence[StudyConfig], sites: Iterable[str], rounds: Rounds) -> PastStudy:
    """Describe a study at `sites`. `versions` are its settings through amendments, newest last."""
    newest = {name: each for each in versions for name in each.site_names}
    alike: dict[Guarantee | None, list[str]] = {}
    for name in (name for name in sites if newest[name].site(name).trains):
        dp = newest[name].dp_at(name)
        alike.setdefault(Guarantee.of(dp) if dp else None, []).append(name)
    return PastStudy(
        study=versions[-1].digest().hex(),
        protection=tuple(Protection(sites=tuple(names), dp=dp) for dp, names in alike.items()),
        dp_required=versions[-1].dp is not None,
        rounds=rounds,
    )


def _some(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
