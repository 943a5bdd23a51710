"""A site's job: it does what its gate asks, with the site's images and model."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from secure_fl.config.job_limits import beyond_any_limit
from secure_fl.config.limits import refuse
from secure_fl.config.results import RUN_ID
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.layouts.withdrawn import Withdrawn, read_withdrawn
from secure_fl.data.samples import SiteData
from secure_fl.data.site import read_site
from secure_fl.errors import ConfigError
from secure_fl.evaluation.scores import Evaluation
from secure_fl.federation import work
from secure_fl.federation.failures import code_of
from secure_fl.federation.problem import note_failure
from secure_fl.federation.programme import SURVEY, Shape
from secure_fl.federation.site_log import note
from secure_fl.files.cache_claims import release
from secure_fl.jobs.data_record import recorded, require_split
from secure_fl.jobs.device import choose_device, free_device
from secure_fl.jobs.evaluating import check_earlier_run, check_given_model, evaluate_given
from secure_fl.jobs.finding import Findings
from secure_fl.jobs.finish import EXAMPLES, finish
from secure_fl.jobs.gate_link import GateLink
from secure_fl.jobs.joint_training import JointTraining
from secure_fl.jobs.output import diverted
from secure_fl.jobs.results import Reporter
from secure_fl.jobs.stored_update import require_room
from secure_fl.jobs.survey import NO_MODEL, Surveying
from secure_fl.jobs.training import GLOBAL, Training
from secure_fl.merge.units import find_units
from secure_fl.models.build import build_network
from secure_fl.models.hub import without_downloads
from secure_fl.storage.checkpoints import Checkpoints, read_checkpoint
from secure_fl.storage.finding import PICTURE
from secure_fl.training.joint import JointLearner
from secure_fl.training.learner import Learner
from secure_fl.training.parameters import Parameters
from secure_fl.training.private import open_privacy


class SumWork(NamedTuple):
    """A job's part in one kind of sum in `federation.programme.KINDS`."""

    make: Callable[[Training, GateLink, work.Make], work.Made]
    """Calls `secure_sum` for each name. Asked again, it must give the same values."""
    take: Callable[[Training, work.Take], work.Taken] = lambda training, request: work.Taken()


def _make_update(training: Training, gate: GateLink, request: work.Make) -> work.Made:
    stored = training.train(request.round, bytes.fromhex(request.outcome), request.goes_back)
    update, bound = stored.trained.update, training.learner.config.quantisation.moments
    if request.names and np.abs(update.moments).max(initial=0) > np.float32(bound):
        raise ConfigError(
            f"quantisation.moments: the update's moments lie far outside ±{bound:g}. Raise it"
        )
    values = vars(update) | {name: np.array(each) for name, each in stored.checks.items()}
    for name in request.names:
        gate.secure_sum(name, values[name])
    return work.Made.model_validate({"rollback": stored.trained.rollback})


def _vote(training: Training, gate: GateLink, request: work.Make) -> work.Made:
    gate.secure_sum("votes", training.learner.votes())
    return work.Made()


def _give_model(training: Training, gate: GateLink, request: work.Make) -> work.Made:
    gate.secure_sum("weights", read_checkpoint(training.folder / GLOBAL).arrays["weights"])
    return work.Made()


def _make_step(training: Training, gate: GateLink, request: work.Make) -> work.Made:
    for name, vector in cast(JointTraining, training).gradient(request).items():
        gate.secure_sum(name, vector)
    return work.Made()


def _take_step(training: Training, request: work.Take) -> work.Taken:
    cast(JointTraining, training).step(request)
    return work.Taken()


WORK = {
    "update": SumWork(_make_update, Training.merge),
    "vote": SumWork(_vote),
    "step": SumWork(_make_step, _take_step),
    "model": SumWork(_give_model),
}


class SiteJob:
    """Without `downloads`, weights that are not in the cache are an error."""

    def __init__(self, downloads: bool = True) -> None:
        self._downloads, self._gate, self._stack = downloads, GateLink(), contextlib.ExitStack()
        self.close = self._stack.close
        self._findings: Findings | None = None
        self._survey: Surveying | None = None
        self._loaded_with: tuple[work.Load, Withdrawn] | None = None

    def call(self, request: work.Work, answer: work.Ask) -> work.Work:
        """What the job prints or raises may name a patient, so it stays in the site's log."""
        if isinstance(request, work.Describe):
            self._home = Path(request.home)
        self._gate.ask = answer
        with self.quietly(self._home):
            try:
                reply = self._handle(request)
                self._drop_outdated_pictures()
                if self._findings and isinstance(request, work.Load | work.Check | work.Take):
                    self._gate.stands(self._findings.standing())
                return reply
            except Exception as error:
                note_failure(self._home, error)
                return work.Failed(code=code_of(error))
            finally:
                free_device()

    @contextlib.contextmanager
    def quietly(self, home: Path) -> Iterator[None]:
        with diverted(home), contextlib.nullcontext() if self._downloads else without_downloads():
            yield

    def read(self, config: StudyConfig, site: SiteConfig, home: Path, run: Path | None) -> SiteData:
        return read_site(config, site, home, run)

    def learner(self, config: StudyConfig, *arguments: Any, **settings: Any) -> Learner:
        return (JointLearner if config.joint_steps else Learner)(config, *arguments, **settings)

    def export(self, learner: Learner, folder: Path) -> Evaluation:
        return finish(learner, folder)

    def earlier_run(self, run: str, site: str, folder: Path) -> Path:
        if not re.fullmatch(RUN_ID, run):
            raise ConfigError("results.of_run: is not a run's id. Copy it from `secure-fl status`")
        return folder.parent / run

    def _follow_withdrawals(self, request: work.Work) -> None:
        """Load again if a patient has been withdrawn. All state is on disk, as for a restart."""
        if isinstance(request, work.Load):
            self._loaded_with = request, read_withdrawn(self._home)
        elif self._loaded_with:
            (load, before), now = self._loaded_with, read_withdrawn(self._home)
            if now != before:
                self._stack.close()
                self._load(load)
            exported = load.exported or isinstance(request, work.Export)
            self._loaded_with = load.model_copy(update={"exported": exported}), now

    def _drop_outdated_pictures(self) -> None:
        """A step may have drawn a patient who was withdrawn while it was under way."""
        if self._loaded_with and read_withdrawn(self._home) != self._loaded_with[1]:
            for name in (EXAMPLES, PICTURE):
                Path(self._loaded_with[0].folder, name).unlink(missing_ok=True)

    def _handle(self, request: work.Work) -> work.Work:
        self._follow_withdrawals(request)
        if isinstance(request, work.Take | work.Export):
            self._gate.spent = request.epsilon or 0.0
        if self._survey and not isinstance(request, work.Describe | work.Load):
            return self._survey.handle(request, self._gate)
        match request:
            case work.Describe():
                self._config, self._name = StudyConfig.model_validate(request.config), request.site
                refuse(beyond_any_limit(self._config))
                return work.Described(shape=_shape(self._config))
            case work.Load():
                with _released_unless_begun(Path(request.folder)):
                    return self._load(request)
            case work.Check() if self._config.dp_at(self._name):
                # Under DP, an update that cannot be stored wastes the whole cohort's round.
                if request.round <= self._config.rounds:
                    require_room(self._training.folder)
                    # The gate may now charge a round, even one that this job never hears of.
                    self._training.store_split()
            case work.Make(kind="results"):
                return self._reporter.contribute(self._gate, request)
            case work.Released():
                self._reporter.keep(request)
            case work.Export() if not self._config.rounds:
                return self._evaluate()
            case work.Make():
                return WORK[request.kind].make(self._training, self._gate, request)
            case work.Take() if request.kind == SURVEY.name:
                pass  # The site has missed the total, and goes on with its peers' plan.
            case work.Take():
                return WORK[request.kind].take(self._training, request)
            case work.KeepGlobal():
                self._training.keep_global(request)
            case work.Export(endorsed=None):
                return self._training.finish(self.export)
            case work.Export(endorsed=endorsed) if endorsed:
                return self._training.finish_global(endorsed)
        return work.Work()

    def _load(self, request: work.Load) -> work.Loaded:
        home, folder, gate = self._home, Path(request.folder), self._gate
        site = self._config.site(self._name).model_copy(update={"data": request.data})
        sites = tuple(site if each.name == site.name else each for each in self._config.sites)
        config = self._config.model_copy(update={"sites": sites})
        wanted = config.resources_at(site.name).wanted_device
        warnings: list[str] = []
        device = choose_device(wanted, warnings.append)
        for text in warnings:
            note(home, f"Warning: {text}")
        if request.spent:
            require_split(home)
        if config.needs_survey:
            self._survey = Surveying(config, site.name, home, folder)
            return work.Loaded(device=device, gpu_unusable=bool(warnings), merged=None, stored=0)
        data = self.read(config, site, home, None if request.exported else folder)
        data = recorded(data, home, folder, gate.warn)
        of_run = config.results and config.results.of_run
        scores = self.earlier_run(of_run, site.name, folder) if of_run else folder
        self._reporter = Reporter(config, site, data, device, home, folder, scores)
        if not config.rounds:
            check_earlier_run(config, data, scores) if of_run else check_given_model(config)
            self._reporter.check_repeat()
            self._evaluate = partial(evaluate_given, config, site, data, device, folder)
            return work.Loaded(device=device, gpu_unusable=bool(warnings), merged=None, stored=0)
        privacy = open_privacy(config, site, data, gate.budget)
        learner = self.learner(
            config, site, data, device=device, privacy=privacy, salt=request.salt
        )
        training = (JointTraining if config.joint_steps else Training)(learner, home, folder)
        self._training = training
        self._stack.callback(training.close)
        merged, self._findings = training.resume(), training.findings
        # An exported model stays what it is, whatever happens to the data.
        if not request.exported:
            training.review()
        for text in privacy.plan.notes if privacy and merged is None else ():
            note(home, text)
        return work.Loaded(
            device=device, gpu_unusable=bool(warnings), merged=merged, stored=training.stored_round
        )


@contextlib.contextmanager
def _released_unless_begun(folder: Path) -> Iterator[None]:
    """A run that is refused before it has begun keeps no images."""
    try:
        yield
    except Exception:
        if not Checkpoints(folder).rounds():
            release(folder)
        raise


def _shape(config: StudyConfig) -> Shape:
    if config.needs_survey:
        return NO_MODEL
    network = build_network(config)
    parameters, units = Parameters(network), find_units(network, network.shared())
    sizes: list[int] = []
    if config.merge_rule.votes:
        owners = units.spread(np.arange(len(units), dtype=np.int32), len(units))
        sizes = np.bincount(owners, minlength=len(units))[: len(units)].tolist()
    shared = repr([(name, p.shape) for name, p in network.shared().items()]).encode()
    # Sites whose copies of a starting model differ in their history must not train together.
    history = network.history.model_dump_json().encode()
    return Shape(
        digest=hashlib.sha256(parameters.initial_digest + shared + history).hexdigest(),
        weights=len(parameters.initial),
        units=len(units),
        unit_sizes=tuple(sizes),
    )
