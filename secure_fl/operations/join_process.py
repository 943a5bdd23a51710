"""One study's `join`, as a child process of `serve`."""

import contextlib
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, cast

from secure_fl.files.cache_claims import cache_variables

_TIME = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "
_LONGEST_PROBLEM = 2000


class JoinProcess:
    """It ends when its standard input does, so it never outlives `serve` by more than a round."""

    def __init__(
        self, home: Path, overrides: Sequence[str], study: str, tell: Callable[[str], None]
    ) -> None:
        arguments = ["join", study, "--site", home.name, "--served"]
        arguments += (f"--set={each}" for each in overrides)
        own = {"SECURE_FL_HOME": str(home.parent), "PYTHONPATH": os.pathsep.join(sys.path)}
        self.problem = ""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "secure_fl", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **cache_variables(), **own},
            # The terminal's Ctrl-C is for `serve`, which passes it on once.
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._relay, args=(tell,), daemon=True)
        self._reader.start()

    def exit_code(self) -> int | None:
        if (code := self._process.poll()) is not None:
            self._reader.join(1.0)
            self.stop()
        return code

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            cast(IO[bytes], self._process.stdin).close()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _relay(self, tell: Callable[[str], None]) -> None:
        with cast(IO[bytes], self._process.stdout) as output:
            for raw in output:
                line = re.sub(_TIME, "", raw.decode(errors="replace").rstrip())
                if self.problem or line.startswith("secure-fl: "):
                    said = line.removeprefix("secure-fl: ").removeprefix("error: ")
                    self.problem = f"{self.problem} {said}".strip()[:_LONGEST_PROBLEM]
                elif line:
                    tell(line)
