"""The methods that the product is compared with. They see every site's model in the clear."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np

from secure_fl.comparison import methods, rules
from secure_fl.comparison.rules import Floats, Models
from secure_fl.comparison.trial import NO_SAMPLES, SERVER, Trial, play
from secure_fl.config.base import Section
from secure_fl.data.samples import Sample, SiteData, Split
from secure_fl.models.build import build_network
from secure_fl.training.learner import Learner
from secure_fl.training.optimiser import steps_a_round
from secure_fl.training.parameters import flatten
from secure_fl.training.records import LearnerState
from secure_fl.update import Update, Vector

Rule = Callable[[int, Models], Floats]
"""From a round's number and models to the next global model."""


@dataclass(frozen=True, eq=False)
class _History:
    """A FedAvg run: the global model before each round, and the sites' state at the end."""

    key: object
    starts: Vector
    states: Mapping[str, LearnerState]


class Baselines:
    """Keeps what several runs on the same data have in common."""

    def __init__(self) -> None:
        self._history: _History | None = None
        self._pool: dict[tuple[str, ...], Split] = {}

    def run(self, trial: Trial, options: Section) -> None:
        match options:
            case methods.Alone():
                _alone(trial)
            case methods.Pooled():
                self._pooled(trial)
            case methods.FineTuned():
                _fine_tuned(trial, options, self._fedavg(trial, options))
            case methods.Ditto():
                _ditto(trial, options, self._fedavg(trial, options))
            case methods.FedProx():
                _served(trial, _mean(options), proximal=options.mu)
            case methods.FedAvg():
                history = self._fedavg(trial, options)
                for site in trial.honest:
                    if site.name not in trial.scores:
                        trial.score(site.name, _resumed(trial, site.name, history))
            case methods.Balance() | methods.Scclip():
                _peer_to_peer(trial, options)
            case _:
                _served(trial, _robust(trial, options))

    def _fedavg(self, trial: Trial, options: methods.FedAvg) -> _History:
        """Ditto's global model, and the one that is fine-tuned, are FedAvg's own."""
        key = (trial.config, options.weighting)
        if self._history is None or self._history.key != key:
            learners = _plain_learners(trial)
            shape = (trial.config.rounds + 1, len(next(iter(learners.values())).weights()))
            # On disk, since with a large adapter set every round's model would fill the memory.
            with tempfile.TemporaryFile() as file:
                starts = np.memmap(file, np.float32, shape=shape)
            _through_server(trial, learners, _mean(options), starts.__setitem__)
            self._history = _History(key, starts, {n: x.state() for n, x in learners.items()})
            if type(options) is methods.FedAvg:
                _score(trial, learners)
        return self._history

    def _pooled(self, trial: Trial) -> None:
        """One model on the honest sites' images, with as many steps as they take together."""
        config, names = trial.config, tuple(site.name for site in trial.honest)
        splits = [trial.data[name].train for name in names]
        if names not in self._pool:
            self._pool = {names: _joined(splits)}
        network, settings = build_network(config), config.training
        changes = {
            "steps": sum(steps_a_round(settings, len(s.samples), network) for s in splits),
            "cache_megabytes": settings.cache_megabytes * len(names),
        }
        learner = Learner(
            config.model_copy(update={"training": settings.model_copy(update=changes)}),
            trial.honest[0],
            SiteData(self._pool[names], NO_SAMPLES, NO_SAMPLES),
            device=trial.device,
            self_check=False,
        )
        play({"pooled": learner}, trial.rounds)
        _score(trial, dict.fromkeys(names, learner))


class _Joined(Sequence[Sample]):
    def __init__(self, splits: Sequence[Split]) -> None:
        self._places = [(s.samples, i) for s in splits for i in range(len(s.samples))]

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        if isinstance(index, slice):
            return [samples[i] for samples, i in self._places[index]]
        samples, i = self._places[index]
        return samples[i]


def _joined(splits: Sequence[Split]) -> Split:
    patients, start = [], 0
    for split in splits:
        patients += [tuple(start + i for i in patient) for patient in split.patients]
        start += len(split.samples)
    return Split(_Joined(splits), tuple(patients))


def _plain_learners(trial: Trial, **training: object) -> dict[str, Learner]:
    return {site.name: trial.plain_learner(site, **training) for site in trial.config.sites}


def _score(trial: Trial, learners: Mapping[str, Learner]) -> None:
    for name, learner in learners.items():
        trial.score(name, learner)


def _initial(learners: Mapping[str, Learner]) -> Floats:
    return flatten(next(iter(learners.values())).network.shared().values()).astype(np.float64)


def _finite(updates: Mapping[str, Update], initial: Floats) -> dict[str, Floats]:
    """Each site's model. Those that are not finite are dropped, which any rule could do."""
    return {n: initial + u.weights for n, u in updates.items() if np.isfinite(u.weights).all()}


def _alone(trial: Trial) -> None:
    for site in trial.honest:
        learner = trial.learner(site)
        play({site.name: learner}, trial.rounds)
        trial.score(site.name, learner)


def _through_server(
    trial: Trial,
    learners: Mapping[str, Learner],
    rule: Rule,
    record: Callable[[int, Vector], None] = lambda *_: None,
) -> None:
    """Train with a server. `record` gets each round's global model, less the initial one."""
    initial = current = _initial(learners)

    def exchange(round_: int, updates: Mapping[str, Update]) -> None:
        nonlocal current
        if sent := _finite(updates, initial):
            images = np.array([len(trial.data[name].train.samples) for name in sent], np.float64)
            current = rule(round_, Models(np.stack(list(sent.values())), (*sent,), images, current))
        weights = (current - initial).astype(np.float32)
        for learner in learners.values():
            learner.assign(weights)
        record(round_, weights)

    play(learners, trial.rounds, exchange)


def _served(trial: Trial, rule: Rule, **training: object) -> None:
    learners = _plain_learners(trial, **training)
    _through_server(trial, learners, rule)
    _score(trial, learners)


def _weighted(models: Models, weights: Floats) -> Floats:
    return weights @ models.rows / weights.sum() if weights.any() else models.previous


def _mean(options: methods.FedAvg) -> Rule:
    power = 1 if options.weighting == "images" else 0
    return lambda _, models: _weighted(models, models.images**power)


def _robust(trial: Trial, options: Section) -> Rule:
    if isinstance(options, methods.Median):
        return lambda _, models: np.median(models.rows, axis=0)
    weigh = _weigher(options, trial.faulty)

    def rule(round_: int, models: Models) -> Floats:
        weights = weigh(models)
        for name, weight in zip(models.sites, weights, strict=True):
            trial.decided(round_, SERVER, [name], weight > 0)
        return _weighted(models, weights)

    return rule


def _weigher(options: Section, faulty: int) -> Callable[[Models], Floats]:
    match options:
        case methods.Krum():
            return lambda models: rules.krum(models.rows, options, faulty).astype(np.float64)
        case methods.Afa():
            return rules.AdaptiveAveraging(options).weights
        case methods.Asmr():
            return lambda models: models.images * rules.asmr(models, options)
        case methods.Cfl():
            clustering = rules.Clustering(options)
            return lambda models: models.images * clustering.choose(models)
    raise TypeError(f"{type(options).__name__} is not a server's rule")


def _peer_to_peer(trial: Trial, options: methods.Balance | methods.Scclip) -> None:
    """Every site hears every other, and keeps a model of its own."""
    learners, rounds = _plain_learners(trial), trial.config.rounds
    initial = _initial(learners)

    def exchange(round_: int, updates: Mapping[str, Update]) -> None:
        sent = _finite(updates, initial)
        for name, learner in learners.items():
            own, others = initial + learner.weights(), [n for n in sent if n != name]
            if name not in sent or not others:
                continue
            peers = np.stack([sent[other] for other in others])
            if isinstance(options, methods.Balance):
                merged, near = rules.balance(own, peers, options, (round_ - 1) / rounds)
                for other, accepted in zip(others, near, strict=True):
                    trial.decided(round_, name, [other], accepted)
            else:
                heard = sum(trial.config.site(other).fault is not None for other in others)
                faulty = heard if options.f is None else options.f
                merged = rules.self_centred_clipping(own, peers, options.tau, faulty)
            learner.assign((merged - initial).astype(np.float32))

    play(learners, trial.rounds, exchange)
    _score(trial, learners)


def _resumed(trial: Trial, name: str, history: _History, **training: object) -> Learner:
    learner = trial.plain_learner(trial.config.site(name), **training)
    learner.restore(history.states[name])
    return learner


def _fine_tuned(trial: Trial, options: methods.FineTuned, history: _History) -> None:
    rate = trial.config.training.learning_rate * options.rate
    falling = trial.config.fca.tailoring > 0 if options.falling is None else options.falling
    first = trial.config.rounds + 1
    for site in trial.honest:
        learner = _resumed(trial, site.name, history, learning_rate=rate, schedule="constant")
        if falling:
            learner.fine_tune(options.tuning_rounds)
        else:
            play({site.name: learner}, range(first, first + options.tuning_rounds))
        trial.score(site.name, learner)


def _ditto(trial: Trial, options: methods.Ditto, history: _History) -> None:
    """Each site's personal model is pulled towards the global one, and never sent."""
    for site in trial.honest:
        learner = trial.plain_learner(site, proximal=options.mu)
        _pulled_along(trial, site.name, learner, history)


def _pulled_along(trial: Trial, name: str, learner: Learner, history: _History) -> None:
    def follow(round_: int, _: object = None) -> None:
        learner.anchor(np.array(history.starts[round_]))

    follow(0)
    play({name: learner}, trial.rounds, follow)
    trial.score(name, learner)
