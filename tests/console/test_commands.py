"""`console` and `deploy-local` as commands."""

import os
import pty
import re
import signal
import socket
import subprocess
import sys

import pytest
import requests

import secure_fl
from secure_fl.cli.main import main
from secure_fl.operations import local
from secure_fl.storage.home import site_home
from tests.console.kit import words
from tests.network.kit import until


def test_bad_input_exits_2_with_its_remedy(tmp_path, capsys):
    secure_fl.keygen("north")
    home = str(site_home("north"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for arguments, remedy in (
            (["console", str(tmp_path / "gone")], "~/.secure-fl/NAME"),
            (["console", str(site_home("north").parent)], f"such as {home}"),
            (["console", home, "--port", port], "is in use"),
            (["console", home, "--port", "70000"], "Choose another --port"),
            (["deploy-local", "--out", str(tmp_path / "out"), "--port", port], "is in use"),
        ):
            assert main(arguments) == 2
            assert remedy in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_at_a_terminal_it_opens_a_browser_without_the_secret_and_ends_on_ctrl_c(stack, tmp_path):
    secure_fl.keygen("north")
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$1" >{tmp_path}/opened\n')
    browser.chmod(0o700)
    keyboard, terminal = pty.openpty()
    screen = stack.enter_context(os.fdopen(keyboard, "rb", buffering=0))
    process = subprocess.Popen(
        ["setsid", "--ctty", sys.executable, "-m", "secure_fl", "console", site_home("north")],
        stdin=terminal,
        stdout=terminal,
        env=os.environ | {"BROWSER": str(browser), "DISPLAY": ":none"},
        # A shell that runs the tests in the background has them ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(terminal)
    stack.callback(process.kill)
    link = screen.readline().decode().split()[-1]
    opened = until(lambda: (tmp_path / "opened").exists() and (tmp_path / "opened").read_text())
    assert opened.strip() != link
    for each in (link, opened.strip()):
        assert "No study has been proposed" in requests.get(each).text
    assert b"Ctrl-C" in screen.readline()
    os.write(keyboard, b"\x03")
    assert process.wait(60) == 0


def test_deploy_local_shows_every_party_and_ends_by_itself_without_a_terminal(
    tmp_path, capsys, monkeypatch
):
    """The parties themselves run in tests/network/test_commands.py. Here none is started."""
    seen = {}

    def visit(config, out, watcher, ready):
        local.set_up(config, out, "127.0.0.1")
        ready()
        seen["link"] = re.search(r"http://\S+", capsys.readouterr().out)[0]
        with requests.Session() as session:
            first = session.get(seen["link"])
            seen["coordinator"] = words(first)
            seen["site"] = words(session.get(f"{first.url}../site-synthetic-c/datasets"))

    monkeypatch.setattr(local, "deploy", visit)
    assert main(["deploy-local", "--out", str(tmp_path / "out")]) == 0
    assert "Not started" in seen["coordinator"] and "synthetic-f" in seen["coordinator"]
    assert "phantom:2" in seen["site"]
    with pytest.raises(requests.ConnectionError):
        requests.get(seen["link"])
