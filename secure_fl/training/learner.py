"""Everything a site does with its model: train, check, merge and store."""

import math
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.samples import SiteData, Split
from secure_fl.errors import ConfigError
from secure_fl.merge.scores import Moments
from secure_fl.merge.table import local_units, moments_length
from secure_fl.merge.units import find_units
from secure_fl.models.build import build_network
from secure_fl.screening.doubts import Doubt, Doubts
from secure_fl.screening.history import History
from secure_fl.screening.last_good import LastGood
from secure_fl.screening.pooled import Pooled, Scatter, figures
from secure_fl.screening.reasons import Reason
from secure_fl.screening.screen import Behaviour, loss_change
from secure_fl.tasks.own_code import vet_own_code
from secure_fl.tasks.table import task_of
from secure_fl.training.best import Best
from secure_fl.training.ending import Ending
from secure_fl.training.following import follow
from secure_fl.training.leakage_inputs import keep_for_leakage
from secure_fl.training.merging import Merge, Merger, Own
from secure_fl.training.moments import measure_moments, withholds_moments
from secure_fl.training.pace import PaceScreen
from secure_fl.training.parameters import Parameters
from secure_fl.training.peers_view import PeersView, step_seen
from secure_fl.training.picture import write_units
from secure_fl.training.records import LearnerState, Merged, Screened, Trained
from secure_fl.training.second_opinion import Round, SecondOpinion
from secure_fl.training.trainer import Snapshot, Trainer
from secure_fl.training.validate import Panel, observe
from secure_fl.training.views import Views
from secure_fl.update import Source, Update, Vector

if TYPE_CHECKING:
    from secure_fl.training.private import SitePrivacy

_FAR_WORSE = 4.0
_SATURATIONS = 3


class Learner:
    """One site's model. Each round is `train`, then `merge`.

    `salt` is mixed into batches, augmentation and dropout. A real site passes a secret, so that
    nobody else can predict them. With `self_check` off, broken training is not rolled back.
    """

    def __init__(
        self,
        config: StudyConfig,
        site: SiteConfig,
        data: SiteData,
        *,
        device: str = "cpu",
        privacy: "SitePrivacy | None" = None,
        self_check: bool = True,
        salt: int = 0,
    ) -> None:
        if config.dp_at(site.name) and privacy is None:
            raise ConfigError("dp: this command cannot train under DP. Remove `dp`.")
        self.config, self.site, self.data = config, site, data
        self._privacy, self._self_check, self._salt = privacy, self_check, salt
        self.task = task_of(config, site)
        self.warnings = vet_own_code(self.task)
        self.network = build_network(config, device=device)
        self._parameters = Parameters(self.network)
        self._units = find_units(self.network, self.network.shared())
        # Under DP, a patient's augmentation must not follow from their place among the others.
        self._train = self._views(data.train, secrets.randbits(63) if privacy else salt)
        self.trainer = Trainer(
            self.task, site, self.network, self._parameters, self._train, privacy, salt
        )
        self.validation = self._views(data.val, 0)
        # Under DP no validation patient may shape a model, a decision or a score.
        self._panel = Panel.of(Split((), ()) if privacy else data.val)
        observe_with = self._observe if self._panel.indices else None
        self._merger = Merger(config, self._units, observe_with, partial=self.task.partial)
        self._ending = Ending(config, self.trainer, self._units, self._fit, observe_with)
        self._local: NDArray[np.bool_] | None = None
        self._specificity = np.zeros(len(self._units))
        self._locality = np.ones(len(self._units))
        self._moments = np.zeros(self._moment_count, np.float32)
        self._behaviour: Behaviour | None = None
        self._upload = np.zeros(self.shared_parameters, np.float32)
        self._history = History()
        self._pace = PaceScreen(config) if privacy else None
        self._saturations = 0
        self._opinion = SecondOpinion(
            self.task, self.network, self._parameters, self._train, self.validation
        )
        self._good = LastGood()
        self.seeks_opinion = False
        """Whether `merge` takes a second opinion. Whoever would act on that sets it."""
        if privacy:
            privacy.bind(self.network, self.task.losses)

    @property
    def shared_parameters(self) -> int:
        sent = self._sent()
        return len(self._parameters.initial) if isinstance(sent, slice) else int(sent.sum())

    @property
    def screening_seconds(self) -> float:
        return self._merger.screening_seconds

    @property
    def _moment_count(self) -> int:
        scored = self.config.merge_rule.uploads_moments and self._local is None
        return moments_length(len(self._units)) if scored else 0

    def weights(self) -> Vector:
        """All shared parameters, local units too, minus the initial ones."""
        return self._parameters.read()

    def assign(self, weights: Vector) -> None:
        self._parameters.write(weights)
        self._behaviour = None

    def anchor(self, weights: Vector) -> None:
        """Make the FedProx term pull towards `weights`, not towards the last merged model."""
        self.trainer.anchor = weights

    def train(self, round_: int) -> Trained:
        """Train, check the result, and roll back if it is broken."""
        if not self.site.trains:
            return Trained(Update(self._upload, self._moments), None, None, None)
        before, loss_before = self.trainer.snapshot(), self._validation_loss()
        self._history.begin_round(self.weights(), loss_before)
        loss = self._fit(round_)
        self._behaviour = None
        rollback = self._check(loss_before) if self._self_check else None
        if rollback:
            self._load(before)
        del before
        self._moments = self._measure(round_)
        self._upload = self.weights()[self._sent()]
        update = Update(self._upload, self._moments_to_send())
        return Trained(update, loss, self._validation_loss(), rollback)

    def resume(self, update: Update) -> None:
        """Take `update` as this round's upload, so that `merge` can follow `restore`."""
        self._upload, self._moments = update.weights, update.moments

    def keep_peers_view(self, folder: Path, round_: int, sources: Sequence[Source]) -> None:
        """Before `merge`, record for the audit what this round showed to the site's peers."""
        if (start := self._history.start) is None:
            return
        step = step_seen(self.config, self.site.name, start, self._upload, self._sent(), sources)
        if step is not None:
            PeersView(folder).add(round_, start, step)

    def merge(self, round_: int, sources: Sequence[Source]) -> Merged:
        """Screen the cohort means, and merge those that pass. There may be none."""
        if not self.site.trains:
            weights, merged = follow(self.weights(), sources)
            self.assign(weights)
            return merged
        weights, history = self.weights(), self._history
        reach = history.reach(weights, self._parameters.sizes)
        update, now = Update(weights, self._moments), self._current()
        self._remember(round_, weights, now)
        own = Own(update, now, reach, history.shared_loss or 0, self._good.lowest or math.inf)
        filled = [self._with_local_units(source, weights) for source in sources]
        start, pace = weights if history.start is None else history.start, self._pace
        sound = [each for each in filled if not pace or pace.passes(round_, start, each)]
        outcome = self._merger.merge(round_, own, sound)
        judged = dict(zip(sound, outcome.decisions, strict=True))
        decisions = (judged.get(each, Screened(each.cohort, False, "too_far")) for each in filled)
        outcome = replace(outcome, decisions=tuple(decisions))
        began = time.process_time()
        doubt = self._consult(round_, own, sources, filled, outcome)
        seconds = time.process_time() - began
        self._parameters.write(outcome.weights)
        self._behaviour, self._locality = outcome.behaviour, outcome.locality
        if outcome.specificity is not None:
            self._specificity = outcome.specificity
        history.end_round([each.accepted for each in outcome.decisions], self._validation_loss())
        score = outcome.behaviour.score if outcome.behaviour else None
        if score is not None:
            self._ending.offer(round_, score)
        return Merged(
            outcome.decisions,
            self._validation_loss(),
            score,
            outcome.temperature,
            history.rejecting,
            doubt,
            seconds,
        )

    def checks(self) -> dict[str, list[int]]:
        """What the site adds to the round's sum for its peers' second opinions, and its own."""
        if not (self.config.pools_opinions and self.site.trains):
            return {}
        own = self._opinion.read(now.glimpses if (now := self._current()) else None)
        return {
            "size": self._scatter().size(self._upload).tolist(),
            "figures": figures(own, self._opinion.doubts.rounds > 0).tolist(),
        }

    def go_back(self) -> bool:
        """Go on from the last good model, unless the present one is as good. Says if it did."""
        if (weights := self._good.instead_of(self._validation_loss())) is not None:
            self.assign(weights)
        return weights is not None

    def reconsider(self, pooled: Pooled | None) -> Reason | None:
        """Try changed data on the peers' model that doubted it. If all is well, go on from that."""
        peers = self.weights() if self._good.weights is None else self._good.weights
        with self.trying(peers):
            reason = self._opinion.again(peers, pooled)
        if reason is None:
            self._opinion.doubts = Doubts()
        # Under DP the finding must not change the model, from which the uploads come.
        if reason is None and not self._privacy:
            # All that the site has learnt and measured so far rests on the wrong labels.
            self.assign(peers)
            self._history, self._ending.best = History(), None
            self._good = LastGood(self._good.weights)
        return reason

    def overlaps(self, weights: Vector, side: str) -> NDArray[np.float64]:
        """How well a model agrees with each label of `train` or `val`. See `Reading.overlaps`."""
        with self.trying(weights):
            return self._opinion.overlaps(side)

    @contextmanager
    def trying(self, weights: Vector) -> Iterator[None]:
        """Put other weights in the network for a while."""
        own = self._parameters.copy()
        self._parameters.write(weights)
        try:
            yield
        finally:
            self._parameters.load(own)

    def keep_best(self) -> int | None:
        """Go back to the best round's model, and return that round; None if none was kept."""
        self._behaviour = None
        return self._ending.keep_best()

    def fine_tune(self, rounds: int) -> None:
        self._behaviour = None
        self._ending.fine_tune(rounds)

    def tailor(self) -> None:
        # A site that lacks some labels would forget them, and its validation could not tell.
        if self.site.trains and not self.task.partial:
            self._behaviour, self._locality = None, self._ending.tailor(self._locality)

    def wants_vote(self, round_: int) -> bool:
        config = self.config
        undecided = config.merge_rule.votes and self._local is None
        return undecided and config.fca.warmup_rounds <= round_ < config.rounds

    def votes(self) -> NDArray[np.uint8]:
        return (self._specificity > self.config.fca.specificity).astype(np.uint8)

    def elected(self, totals: NDArray[np.int64], sites: int) -> NDArray[np.bool_]:
        """Return the units that the summed votes of `sites` make local."""
        return local_units(totals, sites, self.config.fca.max_local_share)

    def adopt(self, local: NDArray[np.bool_]) -> None:
        """Leave these units out of every later upload. All sites must adopt the same ones."""
        self._local = local.copy()
        self._moments = np.zeros(0, np.float32)

    def state(self, *, copy: bool = True) -> LearnerState:
        """Return what a checkpoint stores. Without `copy`, it is valid until the next change."""
        tensors = self.trainer.tensors().items()
        arrays = {name: np.array(each.cpu().numpy(), copy=copy) for name, each in tensors}
        arrays |= {"specificity": self._specificity, "locality": self._locality}
        optional = {"mask": self._local, "start": self._history.start, "good": self._good.weights}
        arrays |= {name: array for name, array in optional.items() if array is not None}
        values = {"saturations": self._saturations, **self._history.values()}
        values |= {"doubts": self._opinion.doubts.values(), "good": self._good.values()}
        state = LearnerState(arrays, values)
        state = self._pace.added_to(state) if self._pace else state
        return self._ending.best.added_to(state) if self._ending.best else state

    def restore(self, state: LearnerState) -> None:
        arrays = state.arrays
        self._load({name: torch.as_tensor(array) for name, array in arrays.items() if "/" in name})
        # Copied, so that they do not keep a mapped file on the disk after it has been deleted.
        self._specificity, self._locality = arrays["specificity"].copy(), arrays["locality"].copy()
        self._local = arrays["mask"].copy() if "mask" in arrays else None
        self._moments = np.zeros(self._moment_count, np.float32)
        self._saturations = state.values["saturations"]
        self._history = History.stored(arrays.get("start"), state.values)
        self._opinion.doubts = Doubts.stored(state.values.get("doubts"))
        self._good = LastGood(arrays.get("good"), *state.values.get("good", ()))
        if self._pace:
            self._pace.restore(state)
        self._ending.best, self._ending.tailored = Best.stored_in(state), False

    def use_memory_mapped(self, state: Mapping[str, NDArray[Any]], upload: Vector | None) -> None:
        """Use these stored arrays, which are mapped from files, in place of its own copies."""
        self._upload = self._upload if upload is None else upload
        self._history.start = state.get("start", self._history.start)
        self._good.weights = state.get("good", self._good.weights)
        self.trainer.use_memory_mapped(state)

    def epsilon(self) -> float | None:
        """The privacy spent so far; None without DP."""
        return self._privacy.epsilon() if self._privacy else None

    def write_records(self, folder: Path) -> None:
        """Write the picture of local units, and what a later measurement of leakage needs."""
        if self.config.uploads_moments and self.site.trains:
            local = self._locality if self._local is None else self._local.astype(np.float64)
            write_units(self._units, local, self.site.name, folder)
        keep_for_leakage(folder, self._parameters.changing, self.data)

    def _views(self, split: Split, salt: int) -> Views:
        frozen = self._parameters.frozen_digest
        return Views(split, self.network, self.config, frozen, salt, self.site.name)

    def _fit(self, round_: int) -> float | None:
        return self.trainer.fit(round_)

    def _remember(self, round_: int, weights: Vector, now: Behaviour | None) -> None:
        """Keep the last good model for as long as a peer may yet stand aside."""
        config = self.config
        is_needed = (
            config.pools_opinions and config.absence == "continue" and round_ < config.rounds
        )
        if self.seeks_opinion and not is_needed:
            self._good.weights = None
        is_needed &= self.seeks_opinion
        if now:
            self._good.offer(weights if is_needed else None, now.loss, self.config.guard.margin)

    def _consult(
        self, round_: int, own: Own, sent: Sequence[Source], filled: Sequence[Source], seen: Merge
    ) -> Doubt | None:
        """`sent` are the sources as they came, and `filled` the same as whole models."""
        if not (self.seeks_opinion and self.config.seeks_opinions and sent):
            return None
        share, weights = self._scatter().share(self._upload, sent), own.update.weights
        now = Round(round_, weights, own.behaviour, filled, seen.seen, share)
        upload = self._whole(self._upload, weights)
        doubt = self._opinion.of_weights(now, upload, self._good.lowest)
        if (doubt := doubt or self._opinion.of_labels(now)) and doubt.peers is not None:
            # Its own models are spoilt, so the last good one is its peers'.
            self._good = LastGood(doubt.peers)
        return doubt

    def _scatter(self) -> Scatter:
        sizes, sent = self._parameters.sizes, self._sent()
        if not isinstance(sent, slice):
            sizes = [int(each.sum()) for each in np.split(sent, np.cumsum(sizes)[:-1])]
        return Scatter(sizes, self.config.quantisation.weights)

    def _check(self, loss_before: float | None) -> str | None:
        """Return the reason to roll the trained model back, or None if it is sound."""
        if not self._parameters.finite():
            return "non_finite"
        bound = self.config.quantisation.weights
        sent = self.weights()[self._sent()]
        if max(sent.max(initial=0), -sent.min(initial=0)) > bound:
            self._saturations += 1
            if self._saturations >= _SATURATIONS:
                raise ConfigError(
                    f"quantisation.weights: in {_SATURATIONS} rounds running, weights moved "
                    f"further than {bound:g} from their initial values. Raise it, or lower "
                    "`training.learning_rate`."
                )
            return "out_of_range"
        self._saturations = 0
        if (start := self._history.start) is not None and np.array_equal(start[self._sent()], sent):
            return "unmoved"
        if (now := self._current()) and not math.isfinite(now.loss):
            return "non_finite"
        if now and loss_before is not None and now.loss > loss_before + 1:
            return "worse" if loss_change(loss_before, now.loss) > _FAR_WORSE else None
        return None

    def _measure(self, round_: int) -> Vector:
        if not self._moment_count:
            return np.zeros(0, np.float32)
        if self.config.tailoring_rounds and round_ < self.config.rounds:
            # Only the last round's scores are used.
            return Moments.unknown(len(self._units)).to_vector(self.config.quantisation.moments)
        patients = self.data.train.patients
        moments = measure_moments(
            self.network, self._units, self._train, patients, self._privacy, round_
        )
        return moments.to_vector(self.config.quantisation.moments)

    def _moments_to_send(self) -> Vector:
        if len(self._moments) and withholds_moments(self.config, self.site.name):
            return Moments.unknown(len(self._units)).to_vector(self.config.quantisation.moments)
        return self._moments

    def _sent(self) -> NDArray[np.bool_] | slice:
        """Which shared parameters are uploaded."""
        if self._local is None:
            return slice(None)
        return self._units.spread(~self._local, True)

    def _with_local_units(self, source: Source, own: Vector) -> Source:
        weights = self._whole(source.mean.weights, own)
        return replace(source, mean=Update(weights, source.mean.moments))

    def _whole(self, upload: Vector, own: Vector) -> Vector:
        if self._local is None:
            return upload
        weights = own.copy()
        weights[self._sent()] = upload
        return weights

    def _observe(self, weights: Vector | None = None) -> Behaviour:
        if weights is not None:
            self._parameters.write(weights)
        batches = self.validation.plain(self._panel.indices)
        return observe(self.network, self.task, self._panel, batches)

    def _current(self) -> Behaviour | None:
        if self._behaviour is None and self._panel.indices:
            self._behaviour = self._observe()
        return self._behaviour

    def _validation_loss(self) -> float | None:
        now = self._current()
        return now.loss if now and math.isfinite(now.loss) else None

    def _load(self, snapshot: Snapshot) -> None:
        self.trainer.load(snapshot)
        self._behaviour = None
