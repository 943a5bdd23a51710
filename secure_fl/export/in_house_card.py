"""The card of `in-house/`, a model that must stay at its site."""

from secure_fl import __version__
from secure_fl.export.card_results import Scores, results_section
from secure_fl.export.description import Description
from secure_fl.models.blend import BLENDED, second_of
from secure_fl.models.probe_decoder import WITH_DECODER

_GUARD = "Guard this model like the images themselves. It must not leave the site."
_TEMPLATE = """\
# Model card: {site}, in-house

{warning}**{guard}**
It was trained on this site's patients without differential privacy, so it may reveal who they are
and what their images show. No epsilon covers it, or the results on this card. The study's private
model is in `model/`.

A {dims}D {task} model that secure-fl {version} trained after the study's last sum. It is for
research, and is not a medical device. It takes the same input as `model/`, and has the same limits.

    secure-fl predict THIS_FOLDER IMAGE... --out DIR{trust}

## Model

{made}{shortened}

## Results on the test patients

{results}
"""
_SHORTENED = (
    " To save time on a CPU, the site's own network took fewer steps than it would alone. "
    "A study's `training.steps` or `training.epochs` sets that length."
)
_DECODED = " Unlike `model/`, it also has a decoder, which was trained without noise."


def in_house_warning(card: str) -> str | None:
    """Return the warning that must go wherever a model goes, if `card` is that of `in-house/`."""
    return _GUARD if _GUARD in card else None


def _made(backbone: str, share: float | None) -> str:
    further = "the study's private model, trained further on this site's training patients"
    if share is None:
        return f"It is {further}."
    chosen = "That was chosen on the site's validation patients."
    if share == 0:
        return f"It is {further}, which beat a network that the site trained alone. {chosen}"
    own = f"a `{backbone}` that this site trained alone"
    if share == 1:
        return f"It is {own}, to which the study's private model added nothing. {chosen}"
    return (
        f"Its logits are {share:.0%} those of {own}, and {1 - share:.0%} those of {further}. The "
        "shares are fixed unless others were clearly better on the site's validation patients."
    )


def _has_decoder(description: Description) -> bool:
    network = description.network
    return WITH_DECODER in (second_of(network)[1] if BLENDED in network else network)


def in_house_card(
    description: Description,
    share: float | None,
    shortened: bool,
    scores: Scores,
    identified: bool,
    warning: str | None,
) -> str:
    """`share` is that of the site's own network. `warning` is about the site's labels."""
    return _TEMPLATE.format(
        site=description.site,
        warning=f"**Warning: {warning}**\n\n" if warning else "",
        guard=_GUARD,
        dims=description.recipe.dims,
        task=description.recipe.task,
        version=__version__,
        trust=" --trust-code" * bool(description.code),
        made=_made(description.model.backbone, share),
        shortened=_SHORTENED * shortened + _DECODED * _has_decoder(description),
        results=results_section(scores, identified),
    )
