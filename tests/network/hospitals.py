"""Three hospitals and a coordinator, each in a network namespace of its own.

Run as a program inside one more namespace, which stands for the internet. Nothing here can reach
any other network. Each hospital has a link to that namespace, runs a private Ray, and submits
`join` to it. site-a has no route to the coordinator, only to a proxy that inspects TLS.
"""

import contextlib
import http.client
import json
import ssl
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from secure_fl.actors.private import NodeSpec, environment_with, private_ray
from secure_fl.crypto.certificates import self_signed
from tests.network.proxy import Relay
from tests.private_ray import PATIENCE, until

COORDINATOR, PORT = "10.77.0.2", 8443
SITES = ("site-a", "site-b", "site-c")
SECURE_FL = (sys.executable, "-m", "secure_fl")


def ip(arguments, inside=()):
    subprocess.run([*inside, "ip", *arguments.split()], check=True)


def network(stack, number, routed=True):
    """Make a namespace at 10.77.NUMBER.2. Returns the prefix that runs a command in it."""
    hold = ["unshare", "-n", "sh", "-c", "echo; exec cat"]
    holder = stack.enter_context(
        subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    )
    holder.stdout.readline()
    inside = ("nsenter", "-t", str(holder.pid), "-n")
    ip(f"link add name link{number} type veth peer name uplink netns {holder.pid}")
    ip(f"address add 10.77.{number}.1/24 dev link{number}")
    ip(f"link set link{number} up")
    for command in (
        "link set lo up",
        f"address add 10.77.{number}.2/24 dev uplink",
        "link set uplink up",
    ):
        ip(command, inside)
    if routed:
        ip(f"route add 10.77.0.0/16 via 10.77.{number}.1", inside)
    if number:
        # The firewall. Rules of priority 10 let in what the coordinator and the proxy answer.
        ip(f"rule add to 10.77.{number}.2 priority 20 prohibit")
    return inside


def inspecting_proxy(stack, folder):
    for name, content in zip(("proxy.crt", "proxy.key"), self_signed(COORDINATOR), strict=True):
        (folder / name).write_bytes(content)
    inward = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    inward.load_cert_chain(folder / "proxy.crt", folder / "proxy.key")
    outward = ssl.create_default_context(cafile=folder / "tls.crt")

    def connect():
        return http.client.HTTPSConnection(COORDINATOR, PORT, context=outward)

    proxy = stack.enter_context(Relay(connect, inward, "10.77.1.1"))
    ip(f"rule add from 10.77.1.1 ipproto tcp sport {proxy.server_port} priority 10 lookup main")
    return proxy


def accepts_inbound(hospital, outside, number):
    """Whether a listener of our own in the hospital can be reached from the coordinator."""
    listen = "import socket; s = socket.create_server(('', 9000)); print(flush=True); input()"
    dial = f"import socket; socket.create_connection(('10.77.{number}.2', 9000), 2)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*hospital, sys.executable, "-c", listen], **pipes) as listener:
        listener.stdout.readline()
        dialled = subprocess.run([*outside, sys.executable, "-c", dial], capture_output=True)
    return dialled.returncode == 0


def listeners(inside):
    table = subprocess.check_output([*inside, "ss", "-Hltn"], text=True)
    return {line.split()[3].rpartition(":")[0] for line in table.splitlines()}


def internet(folder):
    ip("link set lo up")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    ip(f"rule add from {COORDINATOR} ipproto tcp sport {PORT} priority 10 lookup main")
    with contextlib.ExitStack() as stack:
        centre = network(stack, 0)
        hospitals = [network(stack, number, routed=number != 1) for number in (1, 2, 3)]
        proxy = inspecting_proxy(stack, folder)
        found = {"inbound": [accepts_inbound(h, centre, n) for n, h in enumerate(hospitals, 1)]}

        def start(name, *command):
            log = stack.enter_context((folder / "logs" / f"{name}.log").open("w"))
            process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)
            stack.callback(process.wait, PATIENCE)
            stack.callback(process.terminate)
            return process

        tls = "--tls-cert", folder / "tls.crt", "--tls-key", folder / "tls.key"
        options = "--out", folder / "coordinator", "--listen", f"{COORDINATOR}:{PORT}", *tls
        command = *SECURE_FL, "coordinate", folder / "study.yaml", "--set", "engine=in_process"
        parties, bound = [start("coordinator", *centre, *command, *options)], set()
        for site, inside in zip(SITES, hospitals, strict=True):
            way = proxy.url if site == "site-a" else ""
            parties.append(
                start(site, *inside, sys.executable, "-m", __spec__.name, folder, site, way)
            )

        def over():
            bound.update(*map(listeners, hospitals))
            codes = [party.poll() for party in parties]
            return any(codes) or None not in codes

        until(over, 2 * PATIENCE, pause=3)
        found |= {"codes": [party.poll() for party in parties], "bound": sorted(bound)}
        found["inspected"] = sorted({f"{seen.site} {seen.path[:10]}" for seen in proxy.seen})
    print(json.dumps(found))


def hospital(folder, site, proxy):
    """Its Ray knows of its own home only."""
    variables = {"SECURE_FL_HOME": str(folder / site)}
    if proxy:
        variables |= {"https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
    ca = folder / ("proxy.crt" if proxy else "tls.crt")
    join = "join", folder / "study.yaml", "--site", site, "--ca", ca
    with contextlib.ExitStack() as stack:
        # One at a time: Ray gives its agents only 15 s to start, however busy the machine is.
        with FileLock(folder / "ray.lock"):
            ray = stack.enter_context(private_ray([NodeSpec(1, 0, variables=variables)], jobs=True))
        submit = Path(sys.executable).with_name("ray"), "job", "submit", "--address", ray.jobs_url
        command = [
            *submit,
            "--",
            *SECURE_FL,
            *join,
            "--coordinator",
            f"https://{COORDINATOR}:{PORT}",
        ]
        return subprocess.run(command, env=environment_with(ray.environment)).returncode


if __name__ == "__main__":
    sys.exit((hospital if sys.argv[2:] else internet)(Path(sys.argv[1]), *sys.argv[2:]))
