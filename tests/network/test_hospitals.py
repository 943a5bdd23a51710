"""The deployment as hospitals would run it. `hospitals.py` describes the networks."""

import json
import shutil
import subprocess
import sys

import pytest

import secure_fl
from secure_fl.operations.local import set_up
from tests.network.hospitals import COORDINATOR, SITES
from tests.studies import tiny_study

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1500)]


def namespace_prefix():
    probe = (
        "ip link add name one type veth peer name two && ip rule add ipproto tcp sport 1 prohibit"
    )
    if all(map(shutil.which, ("unshare", "nsenter", "ip", "ss"))):
        for options in ("-n", "-rn"):
            command = [
                "unshare",
                options,
                "sh",
                "-c",
                f"{probe} && test -w /proc/sys/net/ipv4/ip_forward",
            ]
            if subprocess.run(command, capture_output=True).returncode == 0:
                return command[:2]
    pytest.skip("network namespaces with veth links and routing rules are unavailable to this user")


def test_three_hospitals_behind_firewalls_each_with_its_own_ray_finish_a_study(tmp_path):
    prefix = namespace_prefix()
    set_up(tiny_study(engine="ray"), tmp_path, COORDINATOR)
    for site in SITES:
        (tmp_path / site).mkdir()
        (tmp_path / "homes" / site).rename(tmp_path / site / site)
    command = [*prefix, sys.executable, "-m", "tests.network.hospitals", tmp_path]
    ran = subprocess.run(command, capture_output=True, text=True)
    logs = {path.stem: path.read_text() for path in (tmp_path / "logs").iterdir()}
    assert ran.returncode == 0, (ran.stderr, logs)
    found = json.loads(ran.stdout)
    assert found["codes"] == [0] * 4, logs
    assert found["inbound"] == [False] * 3
    assert set(found["bound"]) <= {"127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"}
    assert "site-a /v1/answer" in found["inspected"]
    assert all(request.startswith("site-a ") for request in found["inspected"])

    extracts = []
    for site in SITES:
        assert "succeeded" in logs[site]
        assert "private Ray" not in logs[site]
        (folder,) = (tmp_path / site / site / "runs").iterdir()
        assert secure_fl.load_model(folder / "model").classes
        extracts.append(secure_fl.make_extract(folder, tmp_path / f"{site}.extract.json"))
    assert not list((tmp_path / "coordinator").rglob("*.safetensors"))
    assert secure_fl.audit_run(tmp_path / "coordinator", extracts=extracts).passed
