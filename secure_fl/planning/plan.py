"""The planner: a pure function from the survey's total to the settings that a study leaves out."""

import math
from dataclasses import replace

from secure_fl.config.plan import Plan
from secure_fl.config.study import StudyConfig
from secure_fl.planning.bins import CHANNELS
from secure_fl.planning.costs import Size
from secure_fl.planning.draft import Draft, key_of, stated
from secure_fl.planning.fingerprint import USUAL_SLICES, Fingerprint, fingerprint
from secure_fl.planning.recipe import (
    LEAST_BATCH,
    LONGEST_SIDES,
    MOST_OF_THE_DATA,
    PASSES,
    PRIVATE_SIDE,
    SLICES_A_STEP,
)
from secure_fl.planning.scales import THICK, Counts, is_private
from secure_fl.planning.sizes import Spacing, at_spacing, coarsened, patch, resized, unpadded

_FLAT_ONLY = ("resnet18", "dinov2", "sam")
_OF_RESNET = {"weights", "encoder", "adapter", "adapter_width", "decoder"}
_PICTURE_CHANNELS = (1, 3)


def plan_from(total: Counts, config: StudyConfig) -> Plan:
    """Plan a study that has no `image_size`. `total` may hold any integers."""
    return _planned(total, config).plan


def reasons(total: Counts, config: StudyConfig) -> dict[str, str]:
    """Return a sentence for each setting that is planned, and under `planning` what it costs."""
    return _planned(total, config).reasons


def explained(total: Counts, config: StudyConfig) -> list[tuple[str, str, str]]:
    """Return the key, the value as a study file has it, and the reason of each planned setting."""
    draft = _planned(total, config)
    chosen = ((key_of(name), value) for name, value in draft.plan if value is not None)
    return [(key, _written(value), draft.reasons[key]) for key, value in chosen]


def _written(value: object) -> str:
    if isinstance(value, tuple):
        return _written(value[0]) if len(value) == 1 else f"[{', '.join(map(_written, value))}]"
    return "null" if value is None else str(value).lower()


def required_dims(config: StudyConfig) -> tuple[int, str] | None:
    """Return the number of axes and its reason, if the study's own settings decide it."""
    model, preprocessing = stated(config)["model"], config.preprocessing
    flat_network = model.get("backbone", "resnet18" * bool(_OF_RESNET & set(model))) in _FLAT_ONLY
    by_setting = {
        "planning.dims": config.planning.dims,
        "preprocessing.spacing": len(preprocessing.spacing or ()),
        "preprocessing.slices": 2 * (preprocessing.slices != "auto"),
        "preprocessing.neighbours": 2 * preprocessing.neighbours,
        "evaluation.slices_as_volume": 2 * config.evaluation.slices_as_volume,
        "model": 2 * flat_network,
        "training.augmentation.flip_axes": 3 * (2 in config.training.augmentation.flip_axes),
    }
    for key, dims in by_setting.items():
        if dims:
            return dims, f"The network is {dims}D, as the study's `{key}` requires."
    if is_private(config):
        # Noise could hide that the images are volumes, so that is not left to the survey.
        return 2, "The network is 2D, as it is under DP unless `planning.dims` says otherwise."
    return None


def _by(values: Size | Spacing) -> str:
    return " x ".join(f"{value:g}" for value in values)


def _planned(total: Counts, config: StudyConfig) -> Draft:
    data = fingerprint(total, config)
    dims, why = required_dims(config) or _dims(data, config)
    if dims == 3 and not data.volumes:
        data = replace(data, volumes=True, sides=(*data.sides[:2], USUAL_SLICES))
    draft = Draft(config, data, dims)
    network = _channels, _network, _scaling, _neighbours
    for decide in *network, _least_batch, _input, _larger_batch, _length:
        decide(draft)
    draft.reasons["image_size"] = f"{why} {draft.reasons['image_size']}"
    draft.reasons["planning"] = _costs(draft)
    return draft


def _dims(data: Fingerprint, config: StudyConfig) -> tuple[int, str]:
    masks = config.outputs.per_pixel
    if not data.volumes:
        return 2, "The network is 2D, since the images are flat."
    if masks and data.some_flat:
        return 2, "The network is 2D, since some patients have flat images."
    any_network = "backbone" not in stated(config)["model"]
    if masks and data.thick and any_network and config.planning.device == "cpu":
        return 2, (
            f"The network is 2D: the slices are at least {THICK} times as thick as a pixel is "
            "wide, and on a CPU a 2D network then learns far more than a 3D one."
        )
    return 3, "The network is 3D, since the images are volumes."


def _channels(draft: Draft) -> None:
    config, count = draft.config, draft.data.channels
    listed = config.channel_names or config.preprocessing.windows[1:]
    usual = _PICTURE_CHANNELS if draft.dims == 2 else (1,)
    if not (listed or config.preprocessing.neighbours) and count not in usual:
        draft.choose("channels", count, f"Most patients' images have {count} channels.")


def _network(draft: Draft) -> None:
    study = draft.study
    is_flat = study.input_channels in _PICTURE_CHANNELS and draft.dims == 2
    is_sliced = draft.slices > 1 and not draft.private
    if (is_flat and not is_sliced) or _OF_RESNET & set(stated(draft.config)["model"]):
        reason = "An encoder that was pretrained on photographs learns from few images."
        # Under DP the default model is the one that suits it.
        if not draft.private:
            draft.choose("backbone", "resnet18", reason)
    elif study.model.backbone == "resnet18":
        kind = "volumes" if draft.dims == 3 else f"{study.input_channels} channels"
        reason = f"No pretrained encoder takes {kind}, so a U-Net is trained from the start."
        if is_flat:
            reason = "Volumes have enough slices to train a U-Net, which draws finer outlines."
        draft.choose("backbone", "dynunet" if study.outputs.per_pixel else "unet", reason)
    if draft.study.model.backbone == "dynunet" and study.model.weights is None:
        device = "a CPU" if draft.on_cpu else "a GPU, as in nnU-Net"
        draft.choose("width", draft.tier.width, f"This is the width for {device}.")


def _scaling(draft: Draft) -> None:
    data, study = draft.data, draft.study
    count = len(study.channel_names or ()) or study.channels or data.channels
    # Grey is repeated for a 2D network. Under DP only the study says how many channels there are.
    is_grey = draft.dims == 2 and (count if draft.private else data.channels) == 1
    # A channel that was not surveyed gets no window.
    windows = (*data.windows, *[None] * count)[: 1 if is_grey else count]
    if any(windows) and len(windows) <= CHANNELS and draft.is_open("intensity"):
        source = (
            "is a usual one for the tissue in which most patients' labels lie"
            if draft.private
            else "holds 99% of the values in all patients' "
            + ("labelled tissue" if study.outputs.per_pixel else "bodies")
        )
        draft.choose("window", windows, f"CT has the same units everywhere. The window {source}.")
    if draft.dims == 3 and not (
        draft.private or data.colour or all(draft.study.preprocessing.windows)
    ):
        reason = "Values without a unit differ between scanners, so each volume is standardised."
        draft.choose("intensity", "zscore", reason)


def _neighbours(draft: Draft) -> None:
    data, study = draft.data, draft.study
    is_thin = draft.slices > 1 and not (data.thick or data.some_flat)
    has_room = (data.channels, study.input_channels, len(study.preprocessing.windows)) == (1, 3, 1)
    is_free = study.outputs.per_pixel and not (draft.private or study.model.weights)
    if is_thin and has_room and is_free:
        reason = "The slices are thin, so the two next to each one help to outline it."
        draft.choose("neighbours", True, reason)


def _least_batch(draft: Draft) -> None:
    if draft.private or not draft.study.outputs.per_pixel:
        return
    if draft.slices > 1 and draft.on_cpu:
        draft.choose(
            "batch_size", SLICES_A_STEP, "Many slices show little, so a step takes several."
        )
    elif draft.study.training.batch_size > LEAST_BATCH:
        draft.choose("batch_size", LEAST_BATCH, "A small batch leaves room for a large input.")


def _input(draft: Draft) -> None:
    data, study, tier = draft.data, draft.study, draft.tier
    shape, masks = tuple(data.sides[axis] for axis in draft.axes), study.outputs.per_pixel
    needed = min(max(shape), math.ceil(tier.thickness / data.thinnest) if data.thinnest else 0)
    side = tier.side if masks else tier.classified_side
    if draft.private:
        side = PRIVATE_SIDE
    longest = LONGEST_SIDES.get(study.model.backbone, LONGEST_SIDES[None])
    size = resized(shape, min(max(side, needed), longest), draft.limits)
    # Rounding to a multiple may take a few pixels.
    loses_detail = 8 * max(size) < 7 * needed
    if masks and not draft.private and (data.volumes or loses_detail):
        reason = (
            "Patches keep each organ's size, whatever the field of view."
            if data.volumes
            else "An image that was shrunk to fit the limits would lose its thinnest structure."
        )
        draft.choose("fit", "patches", reason)
    if draft.study.preprocessing.patches:
        _patches(draft, shape, longest)
        return
    reason = f"The typical image has {_by(shape)} pixels, and each is resized as a whole"
    if side < needed and not loses_detail:
        reason += f", with about {tier.thickness} pixels across its thinnest structure"
    draft.choose("image_size", size, f"{reason}.")


def _patches(draft: Draft, shape: Size, longest: int) -> None:
    data, limits = draft.data, draft.limits
    spacing = draft.config.preprocessing.spacing or ()
    if max(draft.axes) < len(data.spacing):
        extent = [data.extent[axis] for axis in draft.axes]
        if draft.is_open("spacing"):
            spacing = usual = tuple(data.spacing[axis] for axis in draft.axes)
            if draft.on_cpu and data.thinnest:
                coarsest = data.thinnest * max(data.extent[:2]) / draft.tier.thickness
                spacing = coarsened(extent, usual, coarsest, limits)
            reason = "This is the patients' median spacing"
            if spacing != usual:
                reason = f"At the usual {_by(usual)} mm, a patch on a CPU would show too little"
            elif data.thick and draft.dims == 3:
                reason += ", but between few and thick slices their 10th percentile"
            draft.choose("spacing", spacing, f"{reason}.")
        shape = at_spacing(extent, spacing) if spacing else shape
    wanted = tuple(min(n, longest) for n in shape)
    size = patch(unpadded(wanted, spacing, limits) if draft.on_cpu else wanted, spacing, limits)
    covers = all(own >= n for own, n in zip(size, shape, strict=True))
    reason = "covers it" if covers else "is as much of it as is worth the time and memory"
    draft.choose(
        "image_size", size, f"The typical image has {_by(shape)} pixels. A patch {reason}."
    )


def _larger_batch(draft: Draft) -> None:
    limits, (size, spacing) = draft.limits, draft.grid
    most = min(draft.tier.largest_batch, int(MOST_OF_THE_DATA * draft.inputs_a_site))
    larger = range(most * (not draft.private), limits.batch, -1)
    if batch := next((n for n in larger if replace(limits, batch=n).allow(size, spacing)), None):
        draft.choose("batch_size", batch, "The memory that is left goes into a larger batch.")


def _length(draft: Draft) -> None:
    training, batch = draft.config.training, draft.limits.batch
    if draft.private or training.epochs or training.fewest_steps:
        return
    (least, most), affordable = draft.tier.steps, draft.affordable_steps
    # By default each site makes one pass, and one site may hold nearly all images.
    longest_pass = max(least, -(-draft.data.images * draft.slices // batch))
    if draft.on_cpu and not draft.study.preprocessing.patches and longest_pass <= affordable:
        return
    steps = min(max(-(-PASSES * draft.inputs_a_site // batch), least), most)
    reason = (
        f"A round is {PASSES} passes over an average site's images, within {least} to {most} "
        "steps. Every site takes as many, so that a large site's update dwarfs no other."
    )
    if affordable < steps:
        reason = "No more steps fit in `planning.hours`."
    elif least == most:
        reason = "A round is one of nnU-Net's epochs. For longer training, raise `rounds`."
    draft.choose("steps", max(1, min(steps, affordable)), reason)


def _costs(draft: Draft) -> str:
    limits, allowed = draft.limits, draft.config.planning.gigabytes
    memory = limits.network.memory(*draft.grid, limits.batch) / 1e9
    text = f"Training should take about {memory:.1f} GB, of the {allowed:g} that are allowed."
    if draft.private:
        text += " Under DP, `dp` sets how long it takes."
    if not limits.allow(*draft.grid):
        text += (
            " Even the smallest input is beyond the limits in `planning`. Raise them, or state a "
            "smaller network, a smaller batch or fewer steps."
        )
    return text
