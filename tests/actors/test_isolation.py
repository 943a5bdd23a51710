"""A whole simulation on Ray, watched in a network namespace that has only loopback."""

import contextlib
import ipaddress
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from secure_fl.simulation.simulate import simulate
from tests.private_ray import PATIENCE, alive
from tests.studies import tiny_study

pytestmark = pytest.mark.ray

STUDY = tiny_study(6, rounds=3, engine="ray", resources={"cpus": 1})
# In such a namespace the kernel counts each try at another address as "no route", and each
# question to a local name server as "no port".
COUNTERS = "cat /proc/net/snmp /proc/net/snmp6"


def namespace_command():
    for options in ("-n", "-rn"):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            command = ["unshare", options]
            subprocess.run([*command, "ip", "link", "set", "lo", "up"], check=True)
            return command
    return None


def refused_attempts(counters):
    lines = [line.split() for line in counters.splitlines()]
    counts = {line[0]: line[1] for line in lines if len(line) == 2}
    for kind in ("Ip:", "Udp:"):
        counts |= dict(zip(*(line for line in lines if line[0] == kind), strict=True))
    others = ("NoPorts", "Ip6OutNoRoutes", "Udp6NoPorts")
    return int(counts["OutNoRoutes"]) + sum(int(counts.get(name, 0)) for name in others)


def bound_addresses(pid):
    """Of every socket, listening or not, in the namespace of `pid`."""
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]:
                digits = line.split()[1].partition(":")[0]
                words = [int(digits[i : i + 8], 16) for i in range(0, len(digits), 8)]
                address = ipaddress.ip_address(
                    b"".join(w.to_bytes(4, sys.byteorder) for w in words)
                )
                yield getattr(address, "ipv4_mapped", None) or address


@dataclass
class Watched:
    folder: Path
    isolated: bool
    addresses: set = field(default_factory=set)
    processes: set = field(default_factory=set)
    with_torch: dict = field(default_factory=dict)

    def look(self, root):
        children = root.children(recursive=True)
        self.processes |= set(children)
        if children and self.isolated:
            self.addresses |= set(bound_addresses(root.pid))
        for process in children:
            with contextlib.suppress(psutil.Error, OSError):
                title = "".join(process.cmdline()).partition(".")[0]
                if title.endswith("Worker") and not self.with_torch.get(title):
                    maps = Path(f"/proc/{process.pid}/maps").read_text()
                    self.with_torch[title] = "libtorch" in maps


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder, prefix = tmp_path_factory.mktemp("isolated"), namespace_command()
    (folder / "study.yaml").write_text(STUDY.model_dump_json())
    (folder / "home").mkdir()
    script = '"$0" -m secure_fl simulate study.yaml --out out >printed 2>&1'
    if prefix:
        script = f"ip link set lo up && {script}; status=$?; {COUNTERS} >counters; exit $status"
    # What a user has told Ray for other purposes must not reach the private one.
    variables = {"RAY_ADDRESS": "127.0.0.1:1", "HOME": str(folder / "home")}
    command = [*(prefix or []), "sh", "-c", script, sys.executable]
    watched, deadline = Watched(folder, bool(prefix)), time.monotonic() + PATIENCE
    with psutil.Popen(command, cwd=folder, env=os.environ | variables) as process:
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(psutil.NoSuchProcess):
                watched.look(process)
            time.sleep(1)
        if process.poll() is None:
            for each in (*process.children(), process):
                each.kill()
    assert process.returncode == 0, (folder / "printed").read_text()
    return watched


def test_run_listens_on_loopback_only_and_attempts_no_outside_connection(watched):
    if not watched.isolated:
        pytest.skip("network namespaces (`unshare -n`, `ip`) are not available to this user")
    assert watched.addresses
    assert all(address.is_loopback for address in watched.addresses), watched.addresses
    assert refused_attempts((watched.folder / "counters").read_text()) == 0


def test_the_kernel_counts_an_attempt_that_has_no_route():
    """With loopback left down, even the namespace's own address has none."""
    if not (prefix := namespace_command()):
        pytest.skip("network namespaces (`unshare -n`, `ip`) are not available to this user")
    attempt = "import socket; socket.socket().connect_ex(('127.0.0.1', 1))"
    command = [*prefix, "sh", "-c", f'"$0" -c "{attempt}"; {COUNTERS}', sys.executable]
    assert refused_attempts(subprocess.run(command, capture_output=True, text=True).stdout) == 1


def test_the_two_engines_agree(watched, tmp_path):
    on_ray = json.loads((watched.folder / "out" / "summary.json").read_text())
    in_process = simulate(STUDY, tmp_path / "out")
    assert on_ray["rounds_completed"] == in_process.rounds_completed == 3
    for name, site in in_process.sites.items():
        assert site.metrics["dice"] > 0
        assert on_ray["sites"][name]["dice"] == pytest.approx(site.metrics["dice"], abs=0.002)


def test_run_leaves_no_process_and_nothing_of_rays_in_the_home_folder(watched):
    assert len(watched.processes) > 4
    assert not alive(watched.processes)
    assert not (watched.folder / "home" / ".ray").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_aggregators_process_never_loads_torch(watched):
    assert watched.with_torch["ray::SiteWorker"]
    assert not watched.with_torch["ray::AggregatorWorker"]


def test_output_off_a_terminal_is_plain_and_says_that_the_images_are_synthetic(watched):
    printed = (watched.folder / "printed").read_text()
    assert "\x1b" not in printed
    assert "synthetic" in printed
    assert all(f"Round {round_}/3" in printed for round_ in (1, 2, 3))
    assert all(name in printed for name in STUDY.site_names)
