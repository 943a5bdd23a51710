"""Opening sites, each from its own home."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from secure_fl.config.exported import read_exported
from secure_fl.config.study import StudyConfig
from secure_fl.crypto.identity import Identity
from secure_fl.errors import InputError, SecureFLError
from secure_fl.federation import work
from secure_fl.federation.codes import Refusal
from secure_fl.federation.course import StartedFrom
from secure_fl.federation.events import JobRefused
from secure_fl.federation.failures import code_of
from secure_fl.federation.refusals import record_refusal
from secure_fl.federation.site_log import note
from secure_fl.federation.steps import OpenSite
from secure_fl.gate.admission import admit
from secure_fl.gate.job import JobProcess, child
from secure_fl.gate.opening import open_gate
from secure_fl.gate.site import Gate
from secure_fl.planning.complete import unplanned
from secure_fl.site.own_reading import with_own_reading
from secure_fl.site.running import require_room
from secure_fl.site.stored_settings import Settings, as_approved, require_vouchers
from secure_fl.site.terms import place_of, policy_for, require_own_data
from secure_fl.site.upgrade import check_old_runs, upgrade_run
from secure_fl.storage.home import load_identity, site_home
from secure_fl.storage.place import RunPlace
from secure_fl.storage.policy import Policy, PolicyError
from secure_fl.storage.site_state import read_site_state, run_hashes


def child_job(config: StudyConfig) -> work.Job:
    return JobProcess(child, config.deadlines.stall)


@dataclass(frozen=True)
class Sites:
    """A `SiteOpener`. By default its sites are real, with their homes under $SECURE_FL_HOME."""

    job: Callable[[StudyConfig], work.Job] = child_job
    home: Callable[[str], Path] = site_home
    simulated: bool = False
    deployment: str | None = None

    def open(self, name: str, request: OpenSite) -> Gate:
        home = self.home(name)
        with _journalling_refusal(name, request, home):
            try:
                config = StudyConfig.model_validate(request.config)
            except ValidationError:
                raise Refusal("config", "The study is not valid in this release.") from None
            place = RunPlace(home, home, request.run)
            if not self.simulated:
                place = place_of(home, unplanned(config), request.run)
            approved = as_approved(config, place.folder)
            identity, policy = read_home(name, home, approved, place.folder)
            if not self.simulated:
                require_own_data(home, approved, place.folder, policy)
            upgrade_run(place)
            check_old_runs(place.home)
            if not self.simulated:
                admit(config, identity, policy, run_hashes(place.folder, approved), simulated=False)
                own_copy = self.deployment == "join"
                own = with_own_reading(approved, policy, home, place.folder, own_copy=own_copy)
                config = config.model_copy(update={"sites": own.sites})
                require_room(config, policy, place)
            require_vouchers(config, policy, place, request.vouchers)
            stored = Settings(config, approved, place, self.simulated, self.deployment)
            start_job = partial(self.job, config)
            gate = open_gate(config, identity, policy, place, stored, start_job, self.simulated)
            # An audit has only the journal, and not the model that the study started from.
            if start := read_exported(read_site_state(place.folder).config.model.weights):
                gate.journal.record_new(StartedFrom(history=start.history))
            return gate


def read_home(
    name: str,
    home: Path,
    config: StudyConfig,
    folder: Path | None = None,
    *,
    to_finish: bool = False,
) -> tuple[Identity, Policy]:
    """Return the site's key, and its policy for this study, whose run may be in `folder`."""
    try:
        identity = load_identity(home)
    except InputError as error:
        raise Refusal("identity", str(error)) from None
    try:
        policy = policy_for(home, config, folder, to_finish=to_finish)
    except PolicyError as error:
        raise Refusal("policy_file", str(error)) from None
    if policy.site != name:
        raise Refusal("policy_file", f"{home}: the policy is {policy.site}'s, not {name}'s.")
    return identity, policy


@contextlib.contextmanager
def _journalling_refusal(name: str, request: OpenSite, home: Path) -> Iterator[None]:
    """Journal the study and the code, but never the text, if the site does not open."""
    try:
        yield
    except Exception as error:
        digest = None
        with contextlib.suppress(ValueError):
            digest = StudyConfig.model_validate(request.config).digest().hex()
        try:
            refusal = JobRefused(party=name, run=request.run, digest=digest, code=code_of(error))
            record_refusal(home, load_identity(home), refusal)
        except (OSError, SecureFLError) as cause:
            note(home, f"A refused job could not be journalled: {cause}")
        raise
