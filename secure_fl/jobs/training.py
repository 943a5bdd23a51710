"""A site's model from round to round. Each step is on disk before the gate hears of it."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.caveats import SUMMARY_KEY
from secure_fl.evaluation.scores import Evaluation
from secure_fl.federation import work
from secure_fl.federation.codes import Refusal
from secure_fl.federation.messages import Metrics, Scores
from secure_fl.federation.site_log import note
from secure_fl.files.cache_claims import release
from secure_fl.jobs.finding import Findings
from secure_fl.jobs.finish import export_global, remove_global
from secure_fl.jobs.stored_update import (
    UPDATE,
    StoredUpdate,
    keep_only_upload,
    read_update,
    with_mapped_weights,
    write_update,
)
from secure_fl.merge.means import average
from secure_fl.screening.history import KEEPS_REJECTING, REJECTING_ROUNDS
from secure_fl.storage.checkpoints import (
    Checkpoint,
    Checkpoints,
    mapped,
    read_checkpoint,
    write_checkpoint,
)
from secure_fl.storage.earlier_models import set_aside
from secure_fl.storage.metrics import MetricsLog, RoundMetrics, Verdict, read_metrics
from secure_fl.storage.place import Endorsed
from secure_fl.training.learner import Learner
from secure_fl.training.records import LearnerState, Trained
from secure_fl.update import Source, Update

GLOBAL = "global.safetensors"


class Training:
    def __init__(self, learner: Learner, home: Path, folder: Path) -> None:
        self.learner, self._home, self.folder = learner, home, folder
        self._checkpoints = Checkpoints(folder)
        self.findings = Findings(learner, home, folder)
        self._metrics = MetricsLog(folder, learner.config.tensorboard)
        self.close = self._metrics.close
        self._keep_split: Callable[[], None] | None = learner.data.keep_split
        self._stored: StoredUpdate | None = None
        self._cpu_seconds: dict[str, float] = {}
        self._ended = False
        self._round = 0
        """The last round that it has merged."""

    @property
    def stored_round(self) -> int:
        """The round of the update that it holds; 0 if none."""
        return self._stored.round if self._stored else 0

    def resume(self) -> int | None:
        """Go on from the newest state on disk. Returns the round of its checkpoint, if any."""
        self._stored, trained_state = read_update(self.folder) or (None, None)
        if not (rounds := self._checkpoints.rounds()):
            if self._stored:
                raise Refusal("damaged", f"{self.folder} lacks its checkpoints.")
            self._save()
            return None
        self._restore(rounds[-1])
        if self._stored and trained_state and self._stored.round > self._round:
            if not trained_state.arrays:
                raise Refusal("damaged", f"{self.folder} lacks its newest checkpoint.")
            self.learner.restore(trained_state)
            self.learner.resume(self._stored.trained.update)
        self._map_arrays()
        return self._round

    def review(self) -> None:
        """After `resume`, see whether a finding still holds for the data as it now is."""
        self.findings.review(self._round, self._save_between_rounds)

    def train(self, round_: int, local_units: bytes, goes_back: bool = False) -> StoredUpdate:
        """The round's update: the stored one if there is one, or else a new one, now stored."""
        if self._stored and self._stored.round == round_:
            return self._stored
        self._close_round()
        self.store_split()
        if local_units:
            self.learner.adopt(np.frombuffer(local_units, np.bool_))
        if goes_back and self.learner.go_back():
            cause = "a peer has found its own labels or weights at fault"
            note(self._home, f"Round {round_} goes on from the last good model, since {cause}.")
        began = time.process_time()
        trained = self.learner.train(round_)
        self._cpu_seconds = {"train": time.process_time() - began}
        stored = StoredUpdate(round_, trained, self.learner.checks())
        write_update(self.folder, stored, self.learner.state(copy=False))
        self._stored = stored
        self._map_arrays()
        if trained.rollback:
            note(self._home, f"Round {round_}: training was undone ({trained.rollback}).")
        return self._stored

    def merge(self, request: work.Take) -> work.Taken:
        """Screen, merge and store a trained round, once. Asked again, it says how that went."""
        keeps_rejecting = False
        if self._stored and self._stored.round == request.round > self._round:
            keeps_rejecting = self._merge(request, self._stored.trained)
        last = read_metrics(self.folder)[-1]
        return work.Taken(
            accepted={verdict.cohort: verdict.accepted for verdict in last.decisions},
            keeps_rejecting=keeps_rejecting,
            metrics=Metrics(**last.model_dump(include={"loss", "validation_score", "rollback"})),
        )

    def keep_global(self, request: work.KeepGlobal) -> None:
        means = [request.arrays[f"{cohort}/weights"] for cohort in request.sites]
        arrays = {"weights": average(means, list(request.sites.values()))}
        round_, values = request.endorsed.round, {"cohorts": request.endorsed.cohorts}
        write_checkpoint(self.folder / GLOBAL, Checkpoint(round_, arrays, values))

    def finish(self, export: Callable[[Learner, Path], Evaluation]) -> work.Exported:
        """Test and export the newest model."""
        self._close_round()
        if self._ended:
            # The first export has tailored the model in memory.
            self._restore(self._round)
        # A site that never trained has no split yet, so its test patients may still be trained on.
        untrained = self.learner.site.trains and not self._round
        if not untrained:
            self.store_split()
        self._ended = True
        if self._round and self.learner.site.trains and self.learner.config.seeks_opinions:
            self.findings.list_cases()
        keep_only_upload(self.folder)
        set_aside(self.folder, self._round)
        remove_global(self.folder)
        scores = export(self.learner, self.folder).summary()
        # The global model's test prepares its images again, since it may never be asked for.
        release(self.folder)
        self._map_arrays()
        scores |= {SUMMARY_KEY: caveats} if (caveats := self.learner.data.caveats) else {}
        return self._exported({} if untrained else scores)

    def finish_global(self, endorsed: Endorsed) -> work.Exported:
        stored = read_checkpoint(self.folder / GLOBAL)
        if (stored.round, tuple(stored.values["cohorts"])) != (endorsed.round, endorsed.cohorts):
            raise Refusal(
                "damaged", f"{self.folder / GLOBAL} is not that of round {endorsed.round}."
            )
        weights = stored.arrays["weights"]
        return self._exported(export_global(self.learner, weights, endorsed, self.folder).summary())

    def _exported(self, scores: Mapping[str, Any]) -> work.Exported:
        return work.Exported(round=self._round, scores=Scores(**_finite(scores)))

    def _merge(self, request: work.Take, trained: Trained) -> bool:
        """Returns whether the site has now rejected every sum for several rounds running."""
        arrays, began = request.arrays, time.process_time()
        sources = [
            _source(key, sites, arrays)
            for key, sites in sorted(request.sites.items(), key=lambda each: int(each[0]))
        ]
        self.learner.keep_peers_view(self.folder, request.round, sources)
        merged = self.learner.merge(request.round, sources)
        seconds = self._cpu_seconds | request.cpu_seconds | {"merge": time.process_time() - began}
        if self.learner.config.seeks_opinions:
            seconds["merge"] -= merged.opinion_seconds
            seconds["second_opinion"] = merged.opinion_seconds
        if merged.doubt:
            self.findings.record(request.round, merged.doubt)
        verdicts = [Verdict(**_finite(dataclasses.asdict(each))) for each in merged.decisions]
        verdicts += [
            Verdict(cohort=c, accepted=False, reason=r) for c, r in request.rejected.items()
        ]
        metrics = RoundMetrics(
            round=request.round,
            loss=_finite(trained.loss),
            trained_validation_loss=_finite(trained.validation_loss),
            validation_loss=_finite(merged.validation_loss),
            validation_score=_finite(merged.validation_score),
            temperature=_finite(merged.temperature),
            epsilon=request.epsilon,
            rollback=trained.rollback,
            decisions=tuple(sorted(verdicts, key=lambda each: each.cohort)),
            cpu_seconds={name: round(spent, 4) for name, spent in seconds.items()},
        )
        self._metrics.append(metrics)
        self._round = request.round
        self._save()
        if keeps_rejecting := bool(sources) and merged.rejecting == REJECTING_ROUNDS:
            note(self._home, f"Round {request.round}: {KEEPS_REJECTING}")
        return keeps_rejecting

    def _close_round(self) -> None:
        """Store a round whose sums never came, so that the next goes on from its training."""
        if self.stored_round > self._round:
            epsilon = self.learner.epsilon()
            self.merge(work.Take(kind="update", round=self.stored_round, sites={}, epsilon=epsilon))

    def store_split(self) -> None:
        """Store the split, just before the first result depends on it."""
        if self._keep_split:
            self._keep_split()
            self._keep_split = None

    def _save(self) -> None:
        state = self.learner.state(copy=False)
        self._checkpoints.write(Checkpoint(self._round, state.arrays, {"learner": state.values}))
        self._map_arrays()

    def _save_between_rounds(self) -> None:
        """A round that is trained and not merged has its own state, and stores it as it ends."""
        if self.stored_round <= self._round:
            self._save()

    def _map_arrays(self) -> None:
        """Until they are next needed, leave large arrays in the files that hold them anyway."""
        upload = None
        if self._stored:
            self._stored = with_mapped_weights(self.folder, self._stored)
            upload = self._stored.trained.update.weights
        trained = self.stored_round > self._round
        state = mapped(self.folder / UPDATE) if trained else self._checkpoints.mapped(self._round)
        self.learner.use_memory_mapped(state, upload)

    def _restore(self, round_: int) -> None:
        checkpoint = self._checkpoints.read(round_)
        self.learner.restore(LearnerState(dict(checkpoint.arrays), checkpoint.values["learner"]))
        self._round = checkpoint.round
        self._metrics.drop_after(self._round)


def _source(key: str, sites: int, arrays: Mapping[str, NDArray[Any]]) -> Source:
    size, figures = arrays.get(f"{key}/size"), arrays.get(f"{key}/figures")
    mean = Update(arrays[f"{key}/weights"], arrays[f"{key}/moments"])
    return Source(int(key), sites, mean, None if size is None else int(size[0]), figures)


def _finite(value: Any) -> Any:
    """`value` with None for every NaN and infinity in it, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
