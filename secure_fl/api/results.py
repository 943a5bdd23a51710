"""What a study leaves for its investigator, once the sites have released it."""

import contextlib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from secure_fl.coordinator.explanations import last_positions
from secure_fl.coordinator.released import RELEASED_MODEL
from secure_fl.coordinator.run import SitesLeftOut
from secure_fl.errors import RunError, SecureFLError
from secure_fl.federation.global_model import newest_global
from secure_fl.federation.progress import Listener, Notice
from secure_fl.results.report import PAGE, read_results
from secure_fl.storage.checkpoints import read_checkpoint
from secure_fl.storage.run_state import AGGREGATOR_FOLDER, read_run_state
from secure_fl.storage.site_state import GLOBAL_FOLDER


@contextlib.contextmanager
def presenting(out: Path, listener: Listener) -> Iterator[None]:
    """After the run, write the page and the model. The coordinator itself loads no torch."""
    try:
        yield
    except SitesLeftOut:
        _build_model(out, listener)
        raise
    if results := read_results(out):
        from secure_fl.reports.results import write_results_page

        write_results_page(out / PAGE, results)
        listener(Notice(f"The pooled results are in {out / PAGE}, and beside it as JSON and CSV."))
    _build_model(out, listener)


def _build_model(out: Path, listener: Listener) -> None:
    if not (released := out / AGGREGATOR_FOLDER / RELEASED_MODEL).exists():
        return
    if not find_spec("torch"):
        listener(
            Notice(
                f"The global model is released, and its weights are kept in {out}. Building "
                f"{GLOBAL_FOLDER}/ needs PyTorch: run this again with --resume where all of "
                "secure-fl is installed. No site needs to be there."
            )
        )
        return
    from secure_fl.jobs.finish import write_global

    state = read_run_state(out)
    if not (sums := newest_global(state.config, last_positions(state.endings).values())):
        return
    try:
        write_global(state.config, read_checkpoint(released).arrays["weights"], sums, out)
    except SecureFLError as error:
        raise RunError(
            f"the global model is released, but cannot be built here: {error} It needs the "
            "study's initial weights and code. Fix that, and run this again with --resume."
        ) from None
    released.unlink()
    listener(Notice(f"The global model is in {out / GLOBAL_FOLDER}."))
