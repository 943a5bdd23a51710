"""The methods that `compare` knows, and `NAME:key=value,...` as the way to ask for one."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, ValidationError

from secure_fl.config.base import Count, Fraction, NonNegative, Positive, Section
from secure_fl.config.options import read_values
from secure_fl.config.study import StudyConfig
from secure_fl.errors import InputError
from secure_fl.merge.table import RULES

S = TypeVar("S", bound=Section)

Faulty = Annotated[int, Field(ge=0)] | None
"""How many sites a rule takes to be faulty. By default it is told the truth."""


class Alone(Section):
    pass


class Pooled(Section):
    pass


class FedAvg(Section):
    weighting: Literal["images", "sites"] = "images"


class FineTuned(FedAvg):
    tuning_rounds: Count = 4
    rate: Positive = 1.0
    falling: bool | None = None
    """Whether the rate falls over those rounds. By default it does if FCA's own does."""


class FedProx(FedAvg):
    mu: NonNegative = 0.001


class Ditto(FedAvg):
    mu: NonNegative = 0.1


class FedBn(FedAvg):
    pass


class HarmoFl(FedAvg):
    alpha: NonNegative = 0.05
    """How far the weights are moved before each gradient is taken."""
    band: Fraction = 0.0
    """The share of frequencies whose amplitude is replaced. At 0, only the image's mean is."""


class FedSeg(FedAvg):
    weight: NonNegative = 1.0
    """How much the contrastive loss counts."""
    temperature: Positive = 0.07


class IopFl(FedAvg):
    momentum: Fraction = 0.1
    """The share of its personal model that a site keeps in each round."""


class PerFedAvg(FedAvg):
    alpha: NonNegative = 0.03
    """The rate of the step that adapts the model to a site."""


class FedCross(Section):
    pass


class Map(FedAvg):
    alpha: Fraction = 0.9
    """The factor on the logit of a class that the site lacks."""
    scaling: Literal["counts", "presence"] = "counts"
    distillation: Fraction = 0.01
    """The private model's share in the loss that personalises."""


class Median(Section):
    pass


class Krum(Section):
    f: Faulty = None
    m: Count = 1


class Afa(Section):
    xi: Positive = 2.0
    xi_step: NonNegative = 0.5
    prior: Positive = 3.0
    delta: Fraction = 0.95
    angles: Literal["models", "updates"] = "models"


class Asmr(Section):
    angles: Literal["models", "updates"] = "models"


class Cfl(Section):
    threshold: Annotated[float, Field(ge=-1, le=1)] = 0.02
    lasting: bool = True


class Balance(Section):
    gamma: Positive = 0.3
    kappa: NonNegative = 1.0
    alpha: Fraction = 0.5


class Scclip(Section):
    tau: Positive | None = None
    f: Faulty = None


class Oracle(Section):
    pass


class Product(Section):
    sums: Literal["encrypted", "clear"] = "encrypted"


_UNMERGED = {"merge": "none", "screening": "none"}

# Each method's options, and the study settings that it fixes. Tables keep this order.
METHODS: dict[str, tuple[type[Section], Mapping[str, str]]] = {
    "alone": (Alone, _UNMERGED),
    "pooled": (Pooled, _UNMERGED),
    "fedavg": (FedAvg, _UNMERGED),
    "fedavg_ft": (FineTuned, _UNMERGED),
    "fedprox": (FedProx, _UNMERGED),
    "ditto": (Ditto, _UNMERGED),
    "fedbn": (FedBn, _UNMERGED),
    "harmofl": (HarmoFl, _UNMERGED),
    "fedseg": (FedSeg, _UNMERGED),
    "iopfl": (IopFl, _UNMERGED),
    "perfedavg": (PerFedAvg, _UNMERGED),
    "fedcross": (FedCross, _UNMERGED),
    "map": (Map, _UNMERGED),
    "median": (Median, _UNMERGED),
    "krum": (Krum, _UNMERGED),
    "afa": (Afa, _UNMERGED),
    "asmr": (Asmr, _UNMERGED),
    "cfl": (Cfl, _UNMERGED),
    "balance": (Balance, _UNMERGED),
    "scclip": (Scclip, _UNMERGED),
    "oracle": (Oracle, {"screening": "none"}),
    **{name: (Product, {"merge": name}) for name in sorted(RULES) if RULES[name].uploads},
    "unscreened": (Product, {"screening": "none"}),
    "ntk": (Product, {"screening": "ntk"}),
    "guarded": (Product, {"screening": "guarded"}),
    "study": (Product, {}),
}
GROUPS = {
    "tailoring": (
        "alone", "pooled", "fedavg", "fedavg_ft", "fedprox", "ditto", "fca_binary", "fca_smooth",
    ),
    "robustness": (
        "alone", "fedavg", "median", "krum", "afa", "asmr", "cfl", "balance", "scclip", "oracle",
        "unscreened", "ntk", "guarded",
    ),
}  # fmt: skip

# Methods can be paired only if they see the same data and the same seeds.
_COMMON = (
    "task",
    "classes",
    "regions",
    "evaluation",
    "image_size",
    "channels",
    "channel_names",
    "preprocessing",
    "sites",
    "seed",
    "rehearsal",
)
_OF_MERGING = ("cohort_size", "cohorts", "fca", "guard", "gamma")

# Why a method has no form under DP.
_NOT_PRIVATE: dict[type[Section], str] = {
    Pooled: "no site would account for its own patients",
    FineTuned: "its further rounds have no budget",
    Ditto: "its second model has no budget",
    HarmoFl: "its mean amplitude and first gradient have no noise",
    FedSeg: "its class regions mix patients",
    PerFedAvg: "its first gradient has no noise",
    Map: "its class counts and private model have no budget",
}


@dataclass(frozen=True)
class Method:
    """`config` is the study as this method runs it, before a seed and faults are put in."""

    label: str
    options: Section
    config: StudyConfig

    @property
    def encrypted(self) -> bool:
        return isinstance(self.options, Product) and self.options.sums == "encrypted"

    @property
    def uses_cohorts(self) -> bool:
        return isinstance(self.options, Product | Oracle)


def parse_methods(
    texts: Sequence[str], config: StudyConfig, cohort_sizes: Sequence[int | str] = ()
) -> list[Method]:
    """Expands groups, and repeats each method that uses cohorts for each of `cohort_sizes`."""
    methods = []
    for text in (member for given in texts for member in GROUPS.get(given, (given,))):
        name, settings = split_settings(text, "--methods")
        method = _method(name, settings, config)
        if method.uses_cohorts and cohort_sizes and "cohort_size" not in settings:
            sized = ({**settings, "cohort_size": str(size)} for size in cohort_sizes)
            methods += [_method(name, each, config) for each in sized]
        else:
            methods.append(method)
    return list({method.label: method for method in methods}.values())


def split_settings(text: str, flag: str) -> tuple[str, dict[str, str]]:
    name, _, rest = text.partition(":")
    pairs = [piece.partition("=") for piece in re.split(r",(?=\s*[\w.]+=)", rest) if piece]
    settings = {key.strip(): value.strip() for key, _, value in pairs}
    if not all(settings.values()) or len(settings) < len(pairs):
        raise InputError(f"{flag} {text}: write NAME:key=value,key=value, with each key once")
    return name, settings


def labelled(name: str, settings: Mapping[str, str]) -> str:
    listed = ",".join(f"{key}={value}" for key, value in sorted(settings.items()))
    return f"{name}:{listed}" if listed else name


def _method(name: str, settings: Mapping[str, str], config: StudyConfig) -> Method:
    if name not in METHODS:
        close = difflib.get_close_matches(name.lower(), [*METHODS, *GROUPS], 1)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise InputError(f"--methods: {name!r} is not known. {hint}There are {', '.join(METHODS)}")
    kind, fixed = METHODS[name]
    label = labelled(name, settings)
    own = {key: text for key, text in settings.items() if key in kind.model_fields}
    changes = {key: text for key, text in settings.items() if key not in own}
    for key in changes:
        _check_changeable(label, key, kind, fixed)
    place = f"--methods {label}"
    options = validated(kind, read_values(kind, own, place), place)
    values = {**read_values(StudyConfig, changes, place), **fixed}
    method = Method(label, options, _changed(config, values, place))
    if problem := _unfit(name, kind, method.config):
        raise InputError(f"{place}: {problem}")
    return method


def _unfit(name: str, kind: type[Section], config: StudyConfig) -> str | None:
    """Why a method cannot run on a study, with the remedy."""
    outputs = config.outputs
    if kind is FedSeg and not outputs.per_pixel:
        return f"compares pixels with regions, and `task: {config.task}` has none. Leave it out"
    if kind in (FedSeg, Map) and not outputs.exclusive:
        return "needs a softmax over classes, and these outputs may overlap. Leave it out"
    if kind in _NOT_PRIVATE and any(map(config.dp_at, config.site_names)):
        return (
            f"has no form under DP, since {_NOT_PRIVATE[kind]}. Leave it out, or run it without: "
            f"`{name}:dp=null`"
        )
    if kind is Pooled and config.partial_sites:
        return "cannot pool sites that label different classes. Leave it out"
    return None


def _check_changeable(label: str, key: str, kind: type[Section], fixed: Mapping[str, str]) -> None:
    section = key.partition(".")[0]
    if section in _COMMON:
        problem = f"`{section}` must be the same for all methods. Use --set, or --seeds"
    elif section in fixed or (section in _OF_MERGING and kind not in (Product, Oracle)):
        problem = f"`{section}` does not apply to this method. Remove it"
    elif section not in StudyConfig.model_fields:
        options = ", ".join(kind.model_fields) or "none"
        problem = f"`{key}` is neither a setting of the study nor one of its options ({options})"
    else:
        return
    raise InputError(f"--methods {label}: {problem}")


def _changed(config: StudyConfig, changes: Mapping[str, Any], place: str) -> StudyConfig:
    # Each site's own model is scored, and most methods have no sums to make a global one from.
    # Only what the study states is kept, so that the changes bring the defaults that fit them.
    raw: dict[str, Any] = config.model_dump(exclude_unset=True) | {"global_model": False}
    if "cohort_size" in changes:
        # Every site is simulated on this machine, so there is no peer to hide from.
        raw |= {"cohorts": None, "allow_peer_visibility": True}
    for key, value in changes.items():
        *parents, last = key.split(".")
        node = raw
        for name in parents:
            if not isinstance(node.get(name), dict):
                node[name] = {}
            node = node[name]
        node[last] = value
    return validated(StudyConfig, raw, place)


def validated(kind: type[S], raw: Mapping[str, Any], place: str) -> S:
    try:
        return kind.model_validate(raw)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        cause = first["msg"].removeprefix("Value error, ")
        raise InputError(": ".join(filter(None, [place, key, cause]))) from None
