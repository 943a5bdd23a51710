"""The defaults of a study whose sites train the probe by joint steps."""

from typing import TYPE_CHECKING

from secure_fl.config.dp import DpConfig

if TYPE_CHECKING:
    from secure_fl.config.study import StudyConfig

FOR_TRAINING = {"batch_size": 8, "cache_megabytes": 2048}
VIEWS = {"views": 1}
"""The one view of an image is the image itself, so its features are computed once."""
_TINY = 32
"""A picture with no longer side than this stays with `resnet18`, whose patches are finer."""
_STEPS_IN_ALL, _MOST_STEPS_A_ROUND = 40, 8
# About a third of the gradient of an image that is wholly misjudged. The gradients of masks are
# far longer than the usual bound, so that all patients count alike.
_CLIP_FOR_CLASSES = 12.0


def probe_defaults(config: "StudyConfig") -> dict[str, object]:
    """The settings that change. `dp` is settled before any survey, and the rest after it."""
    model, size = config.model, config.image_size
    tiny = len(size) == 2 and max(size) <= _TINY and config.input_channels in (1, 3)
    unnamed = not model.model_fields_set and (config.surveys or not tiny)
    if not ((unnamed or model.backbone == "probe") and config.joint_steps):
        return {}
    sites = (s.model_copy(update={"dp": _dp(config, s.dp)}) if s.dp else s for s in config.sites)
    changes: dict[str, object] = {"sites": tuple(sites), "dp": config.dp and _dp(config, config.dp)}
    if not config.model_copy(update=changes).joint_steps:
        return {}
    if size:
        training = config.training.with_defaults(**FOR_TRAINING)
        vars(training).update(augmentation=training.augmentation.with_defaults(**VIEWS))
        changes |= {"model": model.with_defaults(backbone="probe"), "training": training}
    return changes


def _dp(config: "StudyConfig", dp: DpConfig) -> DpConfig:
    steps = min(-(-_STEPS_IN_ALL // max(config.rounds, 1)), _MOST_STEPS_A_ROUND)
    dp = dp.with_defaults(steps=steps)
    outputs = config.outputs
    if outputs.per_pixel:
        return dp
    return dp.with_defaults(
        clip_norm=_CLIP_FOR_CLASSES / (1 if outputs.exclusive else len(outputs))
    )
