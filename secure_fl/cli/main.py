"""The `secure-fl` command: its parser and its exit codes."""

import argparse
import atexit
import errno
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from types import FrameType

from secure_fl import __version__
from secure_fl.config.text import visible
from secure_fl.errors import InputError, SecureFLError

# In order of use. Each is a module beside this one, with `add_options` and `run`. The module's
# docstring is the description that the command's --help shows.
COMMANDS = {
    "simulate": "run a study with every site on this machine",
    "init": "write a starting configuration for your folders",
    "check": "list every problem with a configuration and its data",
    "plan": "write the document by which a study is approved",
    "invite": "write a one-time invitation for each site of a study",
    "enrol": "at a site: use an invitation, and fetch the proposed study",
    "keygen": "at a site: make its key, and print the public half",
    "approve": "at a site: agree to a study, and name the data for it",
    "studies": "at a site: list the proposed and approved studies",
    "decline": "at a site: turn down a proposed study",
    "revoke": "at a site: take back an approval",
    "dataset": "at a site: name its data, and say how the labels are read",
    "coordinate": "run a study's coordinator, which hospitals join over HTTPS",
    "serve": "at a site: run every approved study, as a standing service",
    "join": "take part in a study as one hospital, dialling out to its coordinator",
    "status": "show where a run stands, at the coordinator or at a site",
    "console": "decide on studies and follow them in the browser",
    "deploy_local": "try `coordinate` and every site's `join` on this machine",
    "run": "run a study on one organisation's Ray cluster, a node for each site",
    "suspend": "leave a site out of a running study's sums, or let it back",
    "finish": "at a site: end a run that cannot go on, and export its model",
    "withdraw": "at a site: take a patient out, and list what they have entered",
    "clear": "at a site: go on after bad or missing sums, or delete the image cache",
    "audit": "verify a run's records, and write its audit and report",
    "predict": "apply an exported model to images",
    "evaluate": "score an exported model on labelled data",
    "export": "write a model for ONNX Runtime or MONAI, to run without secure-fl",
    "compare": "compare methods over several seeds, with or without faulty sites",
    "self_test": "try every backbone, DP and a resume on this machine's device",
    "bench": "measure speed, traffic and memory on this machine",
}

DEBUG_VARIABLE = "SECURE_FL_DEBUG"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return 0 when it is done, 2 on bad input and 1 on anything else."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A patient's or a class's name may lie outside the terminal's character set.
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None:
        # Or the exit would search all of torch's objects for garbage, which takes over a second.
        atexit.register(gc.freeze)
    args = build_parser().parse_args(argv)
    previous = signal.signal(signal.SIGTERM, _interrupt)
    try:
        from secure_fl.files.cache_claims import sweep

        sweep()
        code: int = args.run(args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # The reader left, as `head` does. Without this, Python complains again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get(DEBUG_VARIABLE):
            raise
        print(f"secure-fl: {visible(_explain(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    finally:
        signal.signal(signal.SIGTERM, previous)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="secure-fl",
        description="Federated learning on medical images, with encrypted aggregation.",
        epilog="Start with `secure-fl simulate --out runs/demo`. "
        "Exit codes: 0 done, 2 bad input, 1 anything else.",
    )
    parser.add_argument("--version", action="version", version=f"secure-fl {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        module = importlib.import_module(f"secure_fl.cli.{name}")
        command = commands.add_parser(
            name.replace("_", "-"), help=summary, description=module.__doc__
        )
        module.add_options(command)
        command.set_defaults(run=module.run)
    return parser


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Make SIGTERM unwind as Ctrl-C does, so that locks are freed and processes ended."""
    raise KeyboardInterrupt


def _explain(error: BaseException) -> str:
    notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
    if isinstance(error, KeyboardInterrupt):
        return f"interrupted.{notes}"
    if isinstance(error, SecureFLError):
        return f"error: {error}{notes}"
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        remedy = " Free some space." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        return f"error: {place}{error.strerror}.{remedy}{notes}"
    if isinstance(error, ModuleNotFoundError) and error.name and not find_spec("torch"):
        return (
            f"error: this command needs `{error.name}`, which an installation for a coordinator "
            "leaves out. Run `pip install .` in secure-fl's folder, or install a site's bundle."
        )
    return (
        f"unexpected error: {type(error).__name__}: {error}{notes}\n"
        f"Set {DEBUG_VARIABLE}=1 to see the traceback, and please report it."
    )
