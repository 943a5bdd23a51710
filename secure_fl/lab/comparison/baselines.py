"""The methods that the product is compared with. They see every site's model in the clear.

FedAvg is from McMahan et al. (2017), and FedProx and Ditto from Li et al. (2020, 2021). IOP-FL was
checked against med-air/IOP-FL, and lacks its adaptation to unseen sites. If `fedavg` is listed
before `iopfl`, `ditto` and `fedavg_ft`, they reuse its run.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from secure_fl.config.base import Section
from secure_fl.data.samples import Sample, SiteData, Split
from secure_fl.errors import InputError
from secure_fl.lab.comparison import (
    fedbn,
    fedcross,
    fedseg,
    harmofl,
    map_,
    methods,
    perfedavg,
    rules,
)
from secure_fl.lab.comparison.rules import Floats, Models
from secure_fl.lab.comparison.server import (
    Rule,
    Server,
    finite_models,
    initial_weights,
    mean,
    weighted,
)
from secure_fl.lab.comparison.trial import NO_SAMPLES, SERVER, Trial, play, with_training
from secure_fl.models.build import build_network
from secure_fl.training.learner import Learner
from secure_fl.training.optimiser import steps_a_round
from secure_fl.training.records import LearnerState
from secure_fl.update import Update, Vector


@dataclass(frozen=True, eq=False)
class _History:
    """What is kept of a FedAvg run."""

    starts: Vector
    """The global model before each round, and after the last."""
    personal: Mapping[str, Vector]
    """IOP-FL's model at each site: a moving average of what it sent."""
    states: Mapping[str, LearnerState]
    """The sites at the end."""


class Baselines:
    """Keeps what several runs on the same data have in common."""

    def __init__(self) -> None:
        self._history: tuple[object, _History] | None = None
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
                _served(trial, mean(options), proximal=options.mu)
            case methods.FedBn():
                fedbn.run(trial, options)
            case methods.HarmoFl():
                harmofl.run(trial, options)
            case methods.FedSeg():
                fedseg.run(trial, options)
            case methods.IopFl():
                _iopfl(trial, self._fedavg(trial, options))
            case methods.PerFedAvg():
                perfedavg.run(trial, options)
            case methods.FedCross():
                fedcross.run(trial)
            case methods.Map():
                map_.run(trial, options)
            case methods.FedAvg():
                history = self._fedavg(trial, options)
                for site in trial.honest:
                    trial.score(site.name, _resumed(trial, site.name, history))
            case methods.Balance() | methods.Scclip():
                _peer_to_peer(trial, options)
            case _:
                _served(trial, _robust(trial, options))

    def _fedavg(self, trial: Trial, options: methods.FedAvg) -> _History:
        """One FedAvg run serves every method that only reads it."""
        momentum = (options if isinstance(options, methods.IopFl) else methods.IopFl()).momentum
        key = (trial.config, options.weighting, momentum)
        if self._history is None or self._history[0] != key:
            self._history = key, _record_fedavg(trial, options, momentum)
        return self._history[1]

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
            with_training(config, **changes),
            trial.honest[0],
            SiteData(self._pool[names], NO_SAMPLES, NO_SAMPLES),
            device=trial.device,
            self_check=False,
        )
        play({"pooled": learner}, trial.rounds)
        trial.score_all(dict.fromkeys(names, learner))


def check_model(method: methods.Method) -> None:
    """Raise unless the method's model can be built, and has the layers that the method needs."""
    options, network = method.options, build_network(method.config)
    if isinstance(options, methods.FedBn) and not fedbn.in_norms(network).any():
        problem = "this model shares no normalisation layer, so it would only repeat `fedavg`"
    elif isinstance(options, methods.FedSeg) and not fedseg.pixel_channels(network, method.config):
        problem = "needs each pixel's features, and this model's last layer reads no map of them"
    else:
        return
    raise InputError(f"--methods {method.label}: {problem}. Leave it out")


def _joined(splits: Sequence[Split]) -> Split:
    samples: list[Sample] = []
    patients = []
    for split in splits:
        patients += [tuple(len(samples) + i for i in patient) for patient in split.patients]
        samples += split.samples
    return Split(samples, tuple(patients))


def _alone(trial: Trial) -> None:
    for site in trial.honest:
        learner = trial.learner(site)
        play({site.name: learner}, trial.rounds)
        trial.score(site.name, learner)


def _served(trial: Trial, rule: Rule, **training: object) -> None:
    learners = trial.plain_learners(**training)
    play(learners, trial.rounds, Server(trial, learners, rule).exchange)
    trial.score_all(learners)


def _record_fedavg(trial: Trial, options: methods.FedAvg, momentum: float) -> _History:
    learners = trial.plain_learners()
    server = Server(trial, learners, mean(options))
    shape = (trial.config.rounds + 1, len(initial_weights(learners)))
    # On disk, since with a large adapter set every round's model would fill the memory.
    with tempfile.TemporaryFile() as file:
        starts = np.memmap(file, np.float32, shape=shape)
    personal: dict[str, Vector] = {}

    def exchange(round_: int, updates: Mapping[str, Update]) -> None:
        for name, update in updates.items():
            if np.isfinite(new := update.weights).all():
                personal[name] = momentum * personal.get(name, new) + (1 - momentum) * new
        starts[round_] = server.exchange(round_, updates)

    play(learners, trial.rounds, exchange)
    return _History(starts, personal, {name: each.state() for name, each in learners.items()})


def _robust(trial: Trial, options: Section) -> Rule:
    if isinstance(options, methods.Median):
        return lambda _, models: np.median(models.rows, axis=0)
    weigh = _weigher(options, trial.faulty)

    def rule(round_: int, models: Models) -> Floats:
        weights = weigh(models)
        for name, weight in zip(models.sites, weights, strict=True):
            trial.decided(round_, SERVER, [name], weight > 0)
        return weighted(models, weights)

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
    learners, rounds = trial.plain_learners(), trial.config.rounds
    initial = initial_weights(learners)

    def exchange(round_: int, updates: Mapping[str, Update]) -> None:
        sent = finite_models(updates, initial)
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
    trial.score_all(learners)


def _resumed(trial: Trial, name: str, history: _History, **training: object) -> Learner:
    learner = trial.plain_learner(trial.config.site(name), **training)
    learner.restore(history.states[name])
    return learner


def _iopfl(trial: Trial, history: _History) -> None:
    for site in trial.honest:
        learner = _resumed(trial, site.name, history)
        learner.assign(history.personal.get(site.name, learner.weights()))
        trial.score(site.name, learner)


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
