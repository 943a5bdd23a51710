"""Why a site and its peers disagree, in the words that its operator reads."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "exchanged", "inverted", "negated", "flipped", "transposed", "shifted", "unlearnable", "weights"
]

_SENTENCES: dict[Kind, str] = {
    "exchanged": "This site's classes seem to be swapped: compared with the other sites, its {}. "
    "Check which value stands for which class, and the site's `label_map`.",
    "inverted": "This site's masks seem to be inverted: they mark as a structure what the other "
    "sites call background. Check which value stands for the background, and the site's "
    "`label_map`.",
    "negated": "This site's labels for {} seem to be inverted: they say present where the other "
    "sites would say absent. Check what 0 and 1 stand for.",
    "flipped": "This site's masks seem to be flipped {}, so that they do not lie on their images. "
    "Check how the masks were exported.",
    "transposed": "This site's masks seem to be {}: their axes are in another order than their "
    "images'. Check how the masks were exported.",
    "shifted": "This site's masks seem to be shifted against their images, by about {} of an "
    "image's side. Check how the masks were cropped, and their origin.",
    "unlearnable": "Neither the other sites' model nor this site's own can tell which label "
    "belongs to which image here, though the other sites learn theirs well. The labels may be "
    "paired with the wrong images.",
    "weights": "The weights that this site sent lie far from the other sites', and fail on its own "
    "patients, so they seem to be corrupted. Check this machine's memory, disk and GPU.",
}


@dataclass(frozen=True)
class Reason:
    kind: Kind
    detail: str = ""

    @property
    def text(self) -> str:
        return _SENTENCES[self.kind].format(self.detail)
