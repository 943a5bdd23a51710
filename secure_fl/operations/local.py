"""`deploy-local`: the real commands over TLS on loopback, with a process and a home for each."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from secure_fl.config.alone import without_dp
from secure_fl.config.history import USUAL_WEIGHTS
from secure_fl.config.load import load_config
from secure_fl.config.plan import Plan
from secure_fl.config.study import StudyConfig
from secure_fl.coordinator.run import refuse_simulation_settings
from secure_fl.crypto.certificates import self_signed
from secure_fl.errors import InputError, RunError
from secure_fl.files.atomic import write_atomically
from secure_fl.files.cache_claims import cache_variables
from secure_fl.files.records import read_record
from secure_fl.network.keys import study_keys
from secure_fl.network.live import STATUS, CoordinatorLive
from secure_fl.planning.complete import completed
from secure_fl.simulation.simulate import permissive_policy
from secure_fl.storage.new_identity import create_identity
from secure_fl.storage.policy_file import write_policy
from secure_fl.storage.summary import Summary, read_summary

COORDINATOR, HOMES, LOGS = "coordinator", "homes", "logs"
STUDY, CERTIFICATE, TLS_KEY = "study.yaml", "tls.crt", "tls.key"
_LOOPBACK = "127.0.0.1"
_STOP_SECONDS = 60


@dataclass(frozen=True)
class PartyProcess:
    process: "subprocess.Popen[bytes]"
    log: Path


Watcher = Callable[[Mapping[str, PartyProcess]], None]
"""Called a few times a second. The coordinator's process is under `""`, each site's by name."""


def deploy(
    config: StudyConfig, out: Path, watcher: Watcher, ready: Callable[[], None] = lambda: None
) -> Summary:
    """Set every party up in `out`, run the study, and end the processes whatever happens.

    `ready` is called once every party has its folder, before any has started.
    """
    config = set_up(config, out, _LOOPBACK)
    ready()
    _fetch_weights(config)
    tls = "--tls-cert", out / CERTIFICATE, "--tls-key", out / TLS_KEY
    listen = "--out", out / COORDINATOR, "--listen", f"{_LOOPBACK}:0", *tls
    with contextlib.ExitStack() as stack:
        parties = {"": stack.enter_context(_started(config, out, "coordinate", "", *listen))}
        status = out / COORDINATOR / STATUS
        try:
            _supervise(parties, watcher, status.exists)
            url = read_record(status, CoordinatorLive).url
            dial = "--coordinator", url, "--ca", out / CERTIFICATE
            for site in config.site_names:
                parties[site] = stack.enter_context(_started(config, out, "join", site, *dial))
            _supervise(
                parties, watcher, lambda: all(p.process.poll() == 0 for p in parties.values())
            )
        finally:
            _stop(parties, config)
    return read_summary(out / COORDINATOR)


def _stop(parties: Mapping[str, PartyProcess], config: StudyConfig) -> None:
    """Signal each party once, and let the sites store a round of DP training. Ctrl-C ends this."""
    running = [party.process for party in parties.values() if party.process.poll() is None]
    private = any(map(config.dp_at, config.site_names))
    for process in running:
        process.terminate()
    if running and private:
        print(
            "Stopping once each site has stored its round. Ctrl-C stops at once.", file=sys.stderr
        )
    for process in running:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(None if private else _STOP_SECONDS)


def _fetch_weights(config: StudyConfig) -> None:
    """Build a pretrained model once, which fills the cache: `join` downloads nothing."""
    if config.needs_survey:
        # The plan may choose a model without weights. If not, the sites say what they lack.
        with contextlib.suppress(InputError, ValueError):
            _fetch_weights(completed(config, Plan(image_size=(64, 64))))
    elif config.model.backbone in USUAL_WEIGHTS or config.model.weights:
        from secure_fl.models.build import build_network

        build_network(config)
        if site := next((each for each in config.sites if config.dp_at(each.name)), None):
            with contextlib.suppress(InputError):  # Then the sites only lack `in-house/`.
                build_network(without_dp(config, site))


def set_up(config: StudyConfig, out: Path, address: str) -> StudyConfig:
    """Write keys, policies, a certificate for `address`, and the study with everyone's key."""
    refuse_simulation_settings(config)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: is not empty, and is kept as it is. Choose another --out.")
    (out / LOGS).mkdir(parents=True)
    fields = config.model_dump(mode="json")
    for site in fields["sites"]:
        site["key"] = create_identity(out / HOMES / site["name"])
    if "engine" not in config.model_fields_set:
        fields["engine"] = "in_process"  # A Ray for each party takes about 1 GB more.
    (out / STUDY).write_text(yaml.safe_dump(fields, sort_keys=False), "utf-8")
    config = load_config(out / STUDY)
    for entry in config.sites:
        policy = permissive_policy(config, entry, study_keys(config))
        write_policy(out / HOMES / entry.name, policy, "Made for a try-out: it allows this study.")
    certificate, secret = self_signed(address)
    write_atomically(out / CERTIFICATE, certificate)
    write_atomically(out / TLS_KEY, secret, 0o600)
    return config


@contextlib.contextmanager
def _started(
    config: StudyConfig, out: Path, command: str, site: str, *options: str | Path
) -> Iterator[PartyProcess]:
    arguments = [command, out / STUDY, *(("--site", site) if site else ()), *options]
    inherited = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
    threads = str(max(1, (os.cpu_count() or 1) // len(config.sites)))
    own = {"SECURE_FL_HOME": str(out / HOMES), "no_proxy": "*"}
    # Patients' images must not land in `out`, which people pass on.
    own |= cache_variables()
    log = out / LOGS / (f"join-{site}.log" if site else "coordinate.log")
    with log.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", "secure_fl", *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            env={"OMP_NUM_THREADS": threads, **inherited, **own},
            # With the terminal's Ctrl-C, the signal from `_stop` would be a party's second.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
        )
    try:
        yield PartyProcess(process, log)
    finally:
        process.kill()
        process.wait()


def _supervise(
    parties: Mapping[str, PartyProcess], watcher: Watcher, done: Callable[[], bool]
) -> None:
    while not done():
        watcher(parties)
        for name, party in parties.items():
            if code := party.process.poll():
                last = party.log.read_text("utf-8", "replace").rpartition("secure-fl: ")[2]
                cause = last.strip().removeprefix("error: ") if code > 0 else "it was killed."
                error = InputError if code == 2 else RunError
                raise error(f"{name or 'the coordinator'} has stopped: {cause} See {party.log}.")
        time.sleep(0.2)
    watcher(parties)


class CoordinatorEcho:
    """A watcher that prints the coordinator's log as it grows."""

    def __init__(self) -> None:
        self._printed = 0

    def __call__(self, parties: Mapping[str, PartyProcess]) -> None:
        with parties[""].log.open("rb") as file:
            file.seek(self._printed)
            lines, end, _ = file.read().rpartition(b"\n")
        self._printed += len(lines + end)
        print((lines + end).decode(errors="replace"), end="", flush=True)
