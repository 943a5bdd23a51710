"""The `dp` section."""

from typing import Annotated, Literal

from pydantic import Field

from secure_fl.config.base import Count, Positive, Section

STARTER_CAP = 8.0
"""`epsilon_cap` in the policy that `keygen` writes."""


class DpConfig(Section):
    """Patient-level differential privacy."""

    epsilon: Annotated[float, Field(ge=0.05, le=1000)]
    """What the whole study may spend at a site. The noise is derived from it."""
    delta: Annotated[float, Field(ge=1e-10, lt=1)] = 1e-5
    """The guarantee's delta. It must be below 1 / training patients."""
    noise: Literal["local", "shared"] = "local"
    """With `shared`, each site adds only a share of the noise, and relies on its peers'."""
    colluders: Count = 1
    """With shared noise, epsilon holds while at most this many sites work against another."""
    method: Literal["joint", "separate"] = "joint"
    """Whether each step is a secure sum over sites. `separate` where the study rules that out."""
    each_image_is_a_patient: bool = False
    """Declares that no two images share a patient, so that no patient ids are needed."""
    sample_rate: Annotated[float, Field(ge=1e-4, le=1)] = 0.5
    """The chance that a training patient takes part in a step."""
    steps: Count = 4
    """Steps a round. Replaces the steps and epochs of `training`."""
    images_per_patient: Count = 4
    """The most images, drawn afresh, that make up one patient's gradient in a step."""
    clip_norm: Positive = 0.1
    """The bound on the norm of one patient's gradient."""
    learning_rate: Positive = 1e-2
    """Replaces `training.learning_rate`."""
    moments_share: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """`separate`: the share of the budget for FCA's moments, at large enough sites. May be 0."""
