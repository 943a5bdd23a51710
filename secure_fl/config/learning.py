"""The `training`, `fca` and `guard` sections, and simulated faults."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, WrapValidator, model_validator

from secure_fl.config.base import Count, Fraction, NonNegative, Positive, Section
from secure_fl.config.code import Factories, Factory
from secure_fl.merge.table import RULES

if TYPE_CHECKING:
    MergeName = str
else:
    # The literal lists the choices in messages and the reference; the table has the last word.
    MergeName = Annotated[
        Literal[tuple(RULES)],
        WrapValidator(lambda name, listed: name if name in list(RULES) else listed(name)),
    ]

FaultKind = Literal[
    "noise", "sign_flip", "random", "dynamic", "head_flip", "label_flip", "nan", "crash", "slow"
]


class AugmentationConfig(Section):
    """Random changes to training images. Zero turns one off."""

    rotation: Annotated[float, Field(ge=0, le=180)] = 10.0
    """Degrees, either way."""
    zoom: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Share by which each axis may grow or shrink."""
    translation: Fraction = 0.05
    """Share of each axis by which the image may move."""
    intensity: Fraction = 0.1
    """Strength of changes to brightness and contrast."""
    gamma: Annotated[float, Field(ge=0, le=4)] = 0.0
    """Intensities are raised to a power between 1 / (1 + this) and 1 + this."""
    flip_axes: tuple[Annotated[int, Field(ge=0, le=2)], ...] = ()
    """Axes that may be mirrored, counted from 0."""
    follow_spacing: bool = True
    """Volumes turn in millimetres, and thick slices turn, grow and move only within themselves."""
    views: Count | None = 16
    """Versions of each image, which can be cached. `null` makes a new one each time."""


class TrainingConfig(Section):
    """Local training, in each round."""

    steps: Count | None = None
    """Steps a round. Default: one pass over the images, and at least `fewest_steps`."""
    fewest_steps: Count | None = None
    """Applies without `steps` and `epochs`. Default: 8, or 24 if no weight is frozen."""
    epochs: Positive | None = None
    """Passes over the images a round, in place of `steps`."""
    batch_size: Count = 4
    """Images a step."""
    balance_classes: bool = True
    """Classification without DP: draw every class equally often, however rare."""
    foreground_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Segmentation without DP: the least share of drawn images that show a structure."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """`sgd` has momentum 0.9."""
    learning_rate: Positive = 3e-3
    """The rate in the first round."""
    schedule: Literal["cooldown", "cosine", "constant"] = "cooldown"
    """`cooldown` holds the rate, then lowers it steadily over the last 30% of the rounds."""
    weight_decay: NonNegative = 0.0
    """The optimiser's weight decay."""
    proximal: NonNegative = 0.0
    """FedProx's mu: the pull towards the last merged model."""
    keep: Literal["last", "best"] = "last"
    """`best` ends with the merged model that had the site's highest validation score."""
    augmentation: AugmentationConfig = AugmentationConfig()
    loss: Factory | None = None
    """Your own or MONAI's. Default: cross-entropy, plus soft Dice for masks."""
    transforms: Factories = ()
    """Further random changes after `augmentation`, each written like `loss`."""
    metrics: Factories = ()
    """Further metrics for the test patients, each written like `loss`."""
    mixed_precision: bool = True
    """Use bfloat16 on a GPU that has it, except under DP."""
    cache_megabytes: Annotated[int, Field(ge=0)] = 256
    """Memory for the cached output of frozen layers. Validation gets as much again."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("`steps` and `epochs` both set a round's length. Remove one")
        return self


class FcaConfig(Section):
    """How far each unit, a layer's output channel, is shared or tailored to its site."""

    temperature: Positive | Literal["auto"] = "auto"
    """Small values tailor more, and large ones average. `auto` chooses on validation data."""
    tailoring: Fraction = 0.0
    """`fca_smooth` without DP: sites share one model, then each tailors it for this share of
    `rounds`, or longer if that helps. At 0 they tailor in every merge."""
    warmup_rounds: Count = 3
    """`fca_binary`: rounds before the sites vote on which units are local."""
    specificity: Fraction = 0.25
    """`fca_binary`: a site votes for a unit to be local if its specificity is above this."""
    max_local_share: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """`fca_binary`: the largest share of units that may become local."""


class GuardConfig(Section):
    """Thresholds of screening."""

    tau: Fraction = 0.6
    """The least agreement with the site's own model that passes the kernel test."""
    margin: NonNegative = 0.25
    """`guarded`: the share by which a step towards a cohort's mean may raise validation loss."""


class Fault(Section):
    """A simulated malfunction of one site."""

    kind: FaultKind
    """What goes wrong."""
    start_round: Count = 1
    """The first round in which it can."""
    probability: Fraction = 1.0
    """The chance that it does, in each round from then on."""
    scale: NonNegative = 1.005
    """`noise`: the standard deviation of the factor on each weight."""
