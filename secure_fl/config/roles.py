"""Whether what each site labels and does fits the rest of the study."""

from typing import TYPE_CHECKING

from secure_fl.config.outputs import check_annotates, check_regions

if TYPE_CHECKING:
    from secure_fl.config.study import StudyConfig


def check_labels(config: "StudyConfig") -> None:
    """Raise `ValueError` unless the settings about labels suit the task and the merge."""
    if config.regions:
        check_regions(config.task, config.classes, config.regions)
    outputs = config.outputs
    for index, site in enumerate(config.sites):
        if site.annotates:
            check_annotates(f"sites[{index}].annotates", outputs, site.annotates)
        if site.ignore_values and outputs.exclusive and not outputs.per_pixel:
            raise ValueError(
                f"sites[{index}].ignore_values: in classification nothing would be left of such "
                "an image. Remove those images from the site's data"
            )
    flat_masks = outputs.per_pixel and len(config.image_size) != 3
    if config.evaluation.slices_as_volume and not flat_masks:
        raise ValueError("evaluation.slices_as_volume: is for 2D segmentation. Remove it")
    if not (config.partial_sites and config.merge_rule.uploads):
        return
    start = f"sites: {config.partial_sites[0]} must learn the classes outside its `annotates`"
    if obstacle := _keeps_weights(config):
        raise ValueError(f"{start} from its peers, but {obstacle}")
    if config.screening == "ntk":
        raise ValueError(
            f"{start} from its peers, but `screening: ntk` rejects them for labelling otherwise. "
            "Use `guarded`"
        )


def check_roles(config: "StudyConfig") -> None:
    """Raise `ValueError` unless every site that only tests can get a model."""
    if not (config.testers and config.rounds):
        return
    if len(config.testers) == len(config.sites):
        raise ValueError("sites: all are `test_only`. Let one train, or set `rounds: 0`")
    if any(site.dp or site.fault for site in config.sites if not site.trains):
        raise ValueError(
            "sites: a `test_only` site has no use for its own `dp` or a `fault`. Remove that"
        )
    if obstacle := _keeps_weights(config):
        raise ValueError(f"sites: a `test_only` site gets its model from the sums, but {obstacle}")


def check_global_model(config: "StudyConfig") -> None:
    """Raise `ValueError` if the study asks for a global model that the sums cannot give."""
    if config.global_model and (obstacle := _keeps_weights(config)):
        raise ValueError(f"global_model: is made from the sums, but {obstacle}")


def _keeps_weights(config: "StudyConfig") -> str | None:
    """The setting that leaves trained weights out of the sums, if any does, and the remedy."""
    if config.merge_rule.votes or not config.merge_rule.uploads:
        return f"`merge: {config.merge}` keeps weights at each site. Use `fca_smooth` or `average`"
    if config.model.local or config.model.shared is not None:
        return "`model.local` or `model.shared` keeps weights at each site. Remove it"
    return None
