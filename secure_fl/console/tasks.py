"""Carries out the console's actions, and remembers how each one ended."""

import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from secure_fl.console.parties import Party
from secure_fl.console.words import explain

_LONGEST_OUTPUT = 20_000
_STOP_SECONDS = 10


@dataclass(frozen=True)
class Action:
    """What a button does."""

    command: tuple[str, ...]
    """The arguments with which `secure-fl` does the same."""
    page: str
    """The page that reports on it, relative to the party's first page."""
    doing: str
    done: str
    failed: str
    """These three are the headlines of that report."""
    work: Callable[[], object] | tuple[str, ...]
    """A function; or a module and its arguments, for work that loads images or models. That runs
    as a process of its own, and its page follows it."""
    then: str | None = None
    """The page to go to after a success, if that is another."""
    link: tuple[str, str] | None = None
    """The words and the page of the next step after a success."""

    @property
    def line(self) -> str:
        return shlex.join(("secure-fl", *self.command))


class Task:
    """One run of an action. What it reports may name patients, so it is kept in memory only."""

    def __init__(self, party: Party, action: Action, typed: Mapping[str, str]) -> None:
        self.party, self.action = party, action
        self.typed = typed
        """The form's fields, with which it is filled in again after a failure."""
        self.running, self.output = True, ""
        self.result: Mapping[str, object] = {}
        """What the function has returned for the page, if that is a mapping."""
        self.error: str | None = None
        self._process = None if callable(action.work) else _start(party, action.work)
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def _work(self) -> None:
        try:
            if callable(self.action.work):
                result = self.action.work()
                self.result = result if isinstance(result, Mapping) else {}
            elif self._process:
                self._follow(self._process)
        except Exception as error:
            self.error = explain(error)
        finally:
            self.running = False

    def _follow(self, process: "subprocess.Popen[str]") -> None:
        output, _ = process.communicate()
        self.output = output[-_LONGEST_OUTPUT:].strip()
        if process.returncode:
            _, found, cause = f"\n{self.output}".rpartition("\nsecure-fl: ")
            self.error = cause.removeprefix("error: ") if found else "The details say why."

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
        self.wait(_STOP_SECONDS)
        if self._process:
            self._process.kill()


def _start(party: Party, module: tuple[str, ...]) -> "subprocess.Popen[str]":
    homes = {"SECURE_FL_HOME": str(party.folder.parent)} if party.is_site else {}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", *module],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, **homes, "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"},
        encoding="utf-8",
        errors="replace",
    )


class Tasks:
    """Every task since the console started, by its number."""

    def __init__(self) -> None:
        self._all: dict[str, Task] = {}

    def start(self, party: Party, action: Action, typed: Mapping[str, str]) -> tuple[str, Task]:
        """Start `action`, unless it is running already, as after a double click."""
        for number, task in self._all.items():
            same = (task.party, task.action.command, task.typed) == (party, action.command, typed)
            if same and task.running:
                return number, task
        number = str(len(self._all) + 1)
        self._all[number] = Task(party, action, typed)
        return number, self._all[number]

    def for_page(self, party: Party, page: str, number: str) -> Task | None:
        """Return the task that the address names, or else this page's latest in a process."""
        own = {each: task for each, task in self._all.items() if task.party == party}
        if (task := own.get(number)) and page in (task.action.page, task.action.then):
            return task
        # The reader may have left the page meanwhile, and must still learn of a failure.
        task = next((each for each in reversed(own.values()) if each.action.page == page), None)
        unsettled = task and not callable(task.action.work) and (task.running or task.error)
        return task if unsettled else None

    def close(self) -> None:
        for task in self._all.values():
            task.stop()
