"""A site takes part in one run of the one study that its operator started `join` with."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import Field

from secure_fl import __version__
from secure_fl.config.study import StudyConfig
from secure_fl.crypto.identity import Identity
from secure_fl.errors import ConfigError, InputError
from secure_fl.federation.amendment import (
    changed_settings,
    check_extension,
    check_resumable,
    without_paths,
)
from secure_fl.federation.codes import Refusal
from secure_fl.federation.host import Party, SiteOpener
from secure_fl.federation.meanings import MEANINGS
from secure_fl.federation.pinning import LOCK_PATIENCE
from secure_fl.federation.resumed import resumed
from secure_fl.federation.steps import OpenSite
from secure_fl.files.records import Record, StorageError, Versioned, read_record, write_record
from secure_fl.gate.admission import admit
from secure_fl.gate.budget import check_budget
from secure_fl.gate.record import read_run_record
from secure_fl.gate.state import State
from secure_fl.network.bodies import Offer
from secure_fl.network.keys import study_keys
from secure_fl.network.served import Served
from secure_fl.planning.complete import unplanned
from secure_fl.protocol.position import START
from secure_fl.site.opening import read_home
from secure_fl.site.own_reading import with_own_reading
from secure_fl.site.stored_settings import with_plan
from secure_fl.site.terms import begun_runs, place_of, require_own_data
from secure_fl.site.upgrade import check_old_runs
from secure_fl.storage.approvals import read_approvals
from secure_fl.storage.lock import lock_folder
from secure_fl.storage.place import RunId
from secure_fl.storage.policy import POLICY, Policy, PolicyError
from secure_fl.storage.policy_file import load_terms
from secure_fl.storage.site_state import begun_in, run_hashes

JOIN_FOLDER = "join"
_JOINED = Path(JOIN_FOLDER, "runs.json")
Stage = Literal["joined", "exported", "finished"]


class JoinedRun(Record):
    run: RunId
    stage: Stage = "joined"
    """`exported`: the site has its model. `finished`: the coordinator needs nothing more."""


class JoinedRuns(Versioned):
    """join/runs.json: the run that this site serves for each study, by the study's hash."""

    studies: dict[str, JoinedRun] = Field(default_factory=dict)


def joined_runs(home: Path) -> JoinedRuns:
    path = home / _JOINED
    return read_record(path, JoinedRuns) if path.exists() else JoinedRuns()


def check_release(offer: Offer) -> None:
    if offer.release != __version__:
        raise InputError(
            f"the coordinator runs secure-fl {offer.release}, and this site {__version__}. "
            "Install the same release everywhere."
        )


@dataclass(frozen=True)
class Enrolment:
    """`new_run` is the operator's consent to that run, in place of an earlier one."""

    site: str
    config: StudyConfig
    home: Path
    new_run: str | None = None
    file: StudyConfig | None = None
    """The study's file, read by itself, if `config` has the settings of a run that it resumes."""
    any_data: bool = False
    """Whether the file may continue a run that began on other data than it is approved on."""
    driven: bool = False
    """Whether the runs that `secure-fl run` began count too, though no `join` lists them."""

    def resuming(self) -> "Enrolment":
        """Return the enrolment with the settings of the run that its file resumes, if any."""
        joined = self.current()
        known = self.new_run or (joined.run if joined else None)
        stages = {each.run: each.stage for each in self._read().studies.values()}
        for run in [known] if known else sorted(stages, reverse=True):
            if not (begun := begun_in(self.folder(run))):
                continue
            config = resumed(begun.config, self.config)
            found = replace(self, config=config, file=self.config)
            over = stages.get(run) == "finished" and config.digest() == begun.config.digest()
            # A file that is approved by itself is another study than one that is over.
            if known or (found._continues(run) and not (over and self._is_listed())):
                return found
        return self

    @property
    def study(self) -> str:
        """The study's hash, which a plan from its survey does not change."""
        return unplanned(self.config).digest().hex()

    def current(self) -> JoinedRun | None:
        studies = self._read().studies
        joined = studies.get(self.study) or next(map(studies.get, self._keys(studies)), None)
        return joined if joined and self.new_run in (None, joined.run) else None

    def exported_before_amendment(self) -> JoinedRun | None:
        """The run whose model this site exported before the study's sites were changed."""
        runs = self._runs()
        for each in self._read().studies.values():
            begun = (
                each.run in runs and each.stage == "exported" and begun_in(self.folder(each.run))
            )
            if begun and begun.config.rounds == self.config.rounds:
                return each
        return None

    def folder(self, run: str) -> Path:
        return place_of(self.home, self.config, run).folder

    @property
    def ledger_folder(self) -> Path:
        """Where the study's ledger, split and log are: the home, unless its data is separate."""
        run = max(self._runs(), default="")
        return self.home if self.config.rehearsal else place_of(self.home, self.config, run).home

    def state(self, run: str) -> State | None:
        with contextlib.suppress(StorageError):
            return read_run_record(self.folder(run)).state
        return None

    def run_folder(self) -> Path | None:
        """The folder of the run that this study serves or continues, if there is one."""
        return self.folder(max(runs)) if (runs := self._runs()) else None

    def admit(self) -> tuple[Identity, Policy]:
        """The site's own check of its own copy of the study, before it dials out."""
        study_keys(self.config)
        folder = self.run_folder()
        with self._explained():
            identity, policy = read_home(self.site, self.home, self.config, folder)
            earlier = run_hashes(folder, self.config) if folder else set()
            policy = admit(self.config, identity, policy, earlier, False)
            if folder:
                require_own_data(self.home, self.config, folder, policy)
            self.as_read(policy)
        if policy.require_dp and policy.epsilon_cap is None:
            raise ConfigError(
                f"{self.home / POLICY}: `require_dp` needs an `epsilon_cap` here, or any epsilon "
                "would satisfy it. Set the most that all studies together may spend."
            )
        return identity, policy

    def as_read(self, policy: Policy) -> StudyConfig:
        """The study, with this site's data read as its dataset says."""
        return with_own_reading(self.config, policy, self.home, self.run_folder(), own_copy=True)

    def spending(self, policy: Policy) -> str | None:
        """Say what a run that is yet to begin will spend. Raises if the cap cannot pay for it."""
        run = max(self._runs(), default="")
        with self._explained():
            if not self.config.rehearsal:
                check_old_runs(self.ledger_folder)
            share = check_budget(self.config, policy, self.ledger_folder, run)
        return share.sentence if share else None

    def check(self, offer: Offer) -> None:
        """Raise unless this site may serve what the coordinator offers."""
        file = self.file or self.config
        if offer.asks and offer.study in (self.study, file.digest().hex()):
            return
        if offer.study != self.study and (kept := changed_settings(self.config, file)):
            raise ConfigError(
                f"the coordinator runs the study {offer.study}, but this site resumes an earlier "
                "run, and keeps that run's settings wherever the file states none: "
                f"{'; '.join(kept)}. If you mean the new values, state them in the file."
            )
        if offer.study != self.study:
            raise ConfigError(
                f"the coordinator runs the study {offer.study}, but this site's copy has the hash "
                f"{self.study}. Compare the two files, every --set, and --rehearse. A local "
                "`model.weights` must start with `./` or `/` in both."
            )
        if (runs := self._runs()) and offer.run not in runs:
            wanted = max(runs)
            raise InputError(
                f"the coordinator offers run {offer.run}, but this site serves run {wanted}. A "
                "second run discloses more and spends more budget. Ask the coordinator's operator "
                f"to resume the first, or agree to this one with `--new-run {offer.run}`."
            )

    def accept(self, offer: Offer) -> None:
        check_release(offer)
        self.check(offer)
        if self.current() is None:
            self.record(offer.run, "joined")

    def answer(self, offer: Offer, tell: Callable[[str], None]) -> Served:
        """Say which run this site serves, to a coordinator that asks. This joins no run."""
        run = max((run for run in self._runs() if not self._is_over(run)), default=None)
        opened = bool(run and begun_in(self.folder(run)))
        check_release(offer)
        try:
            self.check(offer)
        except ConfigError as error:
            if not opened:
                raise
            tell(f"Waiting, since {error}")
        else:
            own = f"run {run}" if run else "no run yet"
            tell(f"The coordinator asks two sites which run they serve. This one serves {own}.")
        stated = (self.file or self.config).agreed()
        kept = {key: value for key, value in self.config.agreed().items() if stated[key] != value}
        return Served(study=self.study, run=run, opened=opened, kept=kept)

    def record(self, run: str, stage: Stage) -> None:
        (self.home / JOIN_FOLDER).mkdir(exist_ok=True)
        # The `join` of another study writes to the same file.
        with lock_folder(self.home / JOIN_FOLDER, LOCK_PATIENCE):
            self._record(run, stage)

    def _record(self, run: str, stage: Stage) -> None:
        studies = self._read().studies
        unused = (
            k for k, r in studies.items() if self._continues(r.run) and self._is_unused(r.run)
        )
        for key in {*self._keys(studies), *unused}:
            del studies[key]
        studies[self.study] = JoinedRun(run=run, stage=stage)
        write_record(self.home / _JOINED, JoinedRuns(studies=studies))

    def _keys(self, studies: dict[str, JoinedRun]) -> list[str]:
        """The hashes, of this release or an earlier one, under which this study's run is listed."""
        return [
            key
            for key, each in studies.items()
            if (folder := self.folder(each.run)).exists() and key in run_hashes(folder, self.config)
        ]

    def _is_listed(self) -> bool:
        with contextlib.suppress(PolicyError):
            return self.study in (*read_approvals(self.home), *load_terms(self.home).configurations)
        return False

    def _runs(self) -> list[str]:
        """The runs that this site may serve. With none, it serves the first that is offered."""
        if joined := self.current():
            return [joined.run]
        if self.new_run:
            return [self.new_run]
        runs = (each.run for each in self._read().studies.values())
        return [run for run in runs if self._continues(run) and not self._is_unused(run)]

    def _is_over(self, run: str) -> bool:
        """Whether the run has finished, and this study gives it no more rounds."""
        stages = {each.stage for each in self._read().studies.values() if each.run == run}
        begun = begun_in(self.folder(run))
        return stages == {"finished"} and not (begun and self.config.rounds > begun.config.rounds)

    def _is_unused(self, run: str) -> bool:
        """Whether the site has opened the run, and has neither trained nor sent anything in it."""
        state = self.state(run)
        return state is not None and state.turn == START

    def _continues(self, run: str) -> bool:
        """Whether this study resumes or extends `run`, under a new hash."""
        if not (begun := begun_in(self.folder(run))):
            return False
        # A file that is approved on other data is another study, however alike the two are.
        approval = read_approvals(self.home).get((self.file or self.config).digest().hex())
        if approval and not (self.any_data or approval.fits(begun)):
            return False
        check = check_extension if self.config.rounds > begun.config.rounds else check_resumable
        try:
            check(begun.config, self.config)
        except ConfigError:
            return False
        return True

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            meaning, text = MEANINGS[refusal.code], str(refusal)
            if not text:
                remedy = f"Run `secure-fl approve`, or see {self.home / POLICY}."
                text = f"site {self.site} {meaning.text} {remedy}"
            elif refusal.code == "policy_file":
                text += "\nWith `secure-fl approve`, a policy needs no data or partners."
            raise meaning.error(text) from None

    def _read(self) -> JoinedRuns:
        joined = joined_runs(self.home)
        if not self.driven:
            return joined
        listed, others = {each.run for each in joined.studies.values()}, {}
        for folder, begun in begun_runs(self.home).items():
            if folder.name not in listed:
                state = self.state(begun.run)
                stage: Stage = "finished" if state and state.finished else "joined"
                others[unplanned(begun.config).digest().hex()] = JoinedRun(
                    run=begun.run, stage=stage
                )
        return JoinedRuns(studies=others | joined.studies)


@dataclass(frozen=True)
class EnrolledSite:
    """A `SiteOpener` that takes no setting from a request, but for the plan of a survey."""

    enrolment: Enrolment
    sites: SiteOpener

    def home(self, name: str) -> Path:
        return self.enrolment.home

    def open(self, name: str, request: OpenSite) -> Party:
        joined = self.enrolment.current()
        if name != self.enrolment.site or joined is None or joined.run != request.run:
            raise Refusal("protocol", "Asked to open a run that this site has not joined.")
        folder = self.enrolment.folder(joined.run)
        own = without_paths(with_plan(self.enrolment.config, request, folder))
        return self.sites.open(name, request.model_copy(update={"config": own}))
