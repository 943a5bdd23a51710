"""What a site does with its second opinion: tell its operator, and tell its gate one bit."""

import csv
import hashlib
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from secure_fl.config.text import visible
from secure_fl.data.samples import Split
from secure_fl.evaluation.examples import draw_examples
from secure_fl.federation.site_log import note
from secure_fl.files.atomic import write_atomically
from secure_fl.protocol.position import Standing
from secure_fl.screening.doubts import Doubt
from secure_fl.screening.pooled import Pooled
from secure_fl.storage.finding import CASES, FINDING, PICTURE, Finding, read_finding, write_finding
from secure_fl.training.learner import Learner
from secure_fl.update import Vector

_SHOWN, _MOST_LISTED = 6, 50
_USUAL, _FAR_BELOW = 0.5, 0.25
"""Only a model that agrees with most labels can single out the rest."""


@dataclass(frozen=True, repr=False)
class _Case:
    """An image or a volume, and how well a model agrees with its label."""

    agreement: float
    name: str
    side: str
    split: Split
    index: int
    """Of its image that agrees least."""


class Findings:
    """Keeps the files of the second opinion in a run's folder. All of them stay at the site."""

    def __init__(self, learner: Learner, home: Path, folder: Path) -> None:
        self._learner, self._home, self._folder = learner, home, folder

    def standing(self) -> Standing:
        """What the gate may know. It is read afresh, since the operator may have overruled it."""
        finding = read_finding(self._folder)
        self._learner.seeks_opinion = not (finding and finding.disagrees)
        if finding and finding.standing in ("aside", "overruled"):
            return "aside" if finding.standing == "aside" else "overruled"
        return "sound"

    def record(self, round_: int, doubt: Doubt) -> None:
        learner = self._learner
        worst = [] if doubt.peers is None else self._ranked(doubt.peers)[:_SHOWN]
        if doubt.peers is not None:
            self._draw(worst, doubt.peers)
        finding = Finding(
            round=round_,
            kind=doubt.reason.kind,
            reason=doubt.reason.text,
            standing="private" if learner.config.dp_at(learner.site.name) else "aside",
            cases=tuple(each.name for each in worst),
            data=self._data(),
            pooled=astuple(doubt.pooled) if doubt.pooled else None,
        )
        write_finding(self._folder, finding)
        note(self._home, finding.warning)

    def review(self, merged: int, save: Callable[[], None]) -> None:
        """At a start, look again if the data has changed. `save` stores the learner."""
        finding, learner = read_finding(self._folder), self._learner
        if finding and finding.round > merged:
            # Its round was never stored, and will be merged again.
            (self._folder / FINDING).unlink()
            return
        if not (finding and finding.disagrees) or finding.kind == "weights":
            return
        if finding.data == (data := self._data()):
            return
        if reason := learner.reconsider(Pooled(*finding.pooled) if finding.pooled else None):
            changes = {"kind": reason.kind, "reason": reason.text, "data": data}
        else:
            changes = {"standing": "resolved"}
            if finding.standing != "private":
                save()
        # The picture shows the labels as they were.
        (self._folder / PICTURE).unlink(missing_ok=True)
        write_finding(self._folder, finding := finding.model_copy(update={**changes, "cases": ()}))
        note(self._home, f"The data has changed. {finding.warning}")

    def list_cases(self) -> None:
        """List the single cases whose labels the site's model contradicts."""
        (self._folder / CASES).unlink(missing_ok=True)
        if not (ranked := self._ranked(self._learner.weights())):
            return
        usual = ranked[len(ranked) // 2].agreement
        odd = [each for each in ranked[:_MOST_LISTED] if each.agreement < _FAR_BELOW * usual]
        if usual < _USUAL or not odd:
            return
        rows = [(each.name, each.side, f"{each.agreement:.2f}") for each in odd]
        csv.writer(text := io.StringIO()).writerows([("image", "split", "agreement"), *rows])
        write_atomically(self._folder / CASES, text.getvalue().encode(), mode=0o600)
        note(
            self._home,
            f"The model contradicts the labels of {len(odd)} of {len(ranked)} cases, which may be "
            f"mislabelled, or just hard. {self._folder / CASES} lists them.",
        )

    def _ranked(self, weights: Vector) -> list[_Case]:
        """Every training and validation case, worst first. A volume's slices are one case."""
        cases, data = [], self._learner.data
        for side, split in (("train", data.train), ("val", data.val)):
            parts, images = self._learner.overlaps(weights, side), dict[str, list[int]]()
            for index in range(len(parts)):
                images.setdefault(_name(split, side, index), []).append(index)
            for name, own in images.items():
                (agreed, whole), missed = parts[own].sum(axis=0), np.diff(parts[own])
                index = own[int(missed.argmax())]
                cases.append(_Case(float(np.nan_to_num(agreed / whole)), name, side, split, index))
        return sorted(cases, key=lambda each: each.agreement)

    def _draw(self, cases: Sequence[_Case], weights: Vector) -> None:
        learner = self._learner
        shown = Split(
            tuple(each.split.samples[each.index] for each in cases),
            tuple((position,) for position in range(len(cases))),
            tuple(each.split.origins[each.index] for each in cases if each.split.origins),
        )
        with learner.trying(weights):
            draw_examples(learner.network, learner.task, shown, self._folder / PICTURE)

    def _data(self) -> str:
        contents = sorted(self._learner.data.contents.values())
        return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def _name(split: Split, side: str, index: int) -> str:
    if not split.origins:
        return f"{side} image {index + 1}"
    origin = split.origins[index]
    return visible(origin.slice_of[0] if origin.slice_of else origin.name)
