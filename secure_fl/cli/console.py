"""Show a site's home, or a coordinator's folder, in the browser. Only this machine can connect, and
only with the link that is printed: whoever has that link can approve studies and download models.
"""

import argparse
import contextlib
import os
import sys
import threading
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from secure_fl.console.guard import Guard


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        type=Path,
        metavar="DIR",
        help="a site's home, or the --out folder of `invite`, `coordinate` or `deploy-local`",
    )
    add_console_options(parser)


def add_console_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port", type=int, default=0, metavar="N", help="the console's port (default: a free one)"
    )
    parser.add_argument(
        "--no-browser", action="store_true", help="print the link, and do not open a browser"
    )


def run(args: argparse.Namespace) -> int:
    from secure_fl.console.server import listen, serving

    with listen(args.port) as listener, serving(args.folder.expanduser(), listener) as guard:
        announce(guard, args)
        wait_for_ctrl_c()
    return 0


def at_a_terminal() -> bool:
    """Whether a person is there, who can press Ctrl-C. A job in the background has nobody."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return sys.stdout.isatty() and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return False


def announce(guard: "Guard", args: argparse.Namespace) -> None:
    print(f"The console is at {guard.link}", flush=True)
    # Without a display, Python would start a text browser in this very terminal.
    display = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    if display and at_a_terminal() and not args.no_browser:
        link = guard.single_use_link()
        threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()


def wait_for_ctrl_c() -> None:
    with contextlib.suppress(KeyboardInterrupt):
        print("Ctrl-C closes the console.", flush=True)
        threading.Event().wait()
