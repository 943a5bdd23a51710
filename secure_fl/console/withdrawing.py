"""Withdrawing a patient, after a look at all that they have entered."""

from secure_fl.console.tasks import Action
from secure_fl.console.visits import Page, Visit
from secure_fl.operations import withdrawal


def page(visit: Visit) -> Page:
    return Page("withdraw.html")


def trace(visit: Visit) -> Action:
    patient, unseen = visit.field("patient"), bool(visit.field("unseen"))
    return Action(
        (*_command(visit), "--dry-run"),
        "withdraw",
        doing="Looking for the patient",
        done="Nothing has changed yet",
        failed="The patient could not be looked up",
        work=lambda: {"found": withdrawal.trace(visit.folder, patient, unseen=unseen)},
    )


def withdraw(visit: Visit) -> Action:
    patient, unseen = visit.field("patient"), bool(visit.field("unseen"))
    return Action(
        _command(visit),
        "withdraw",
        doing="Withdrawing the patient",
        done="The patient is withdrawn",
        failed="The withdrawal did not finish, so try it again",
        work=lambda: {"done": withdrawal.withdraw(visit.folder, patient, unseen=unseen)},
    )


def _command(visit: Visit) -> tuple[str, ...]:
    unseen = ["--unseen"] * bool(visit.field("unseen"))
    return "withdraw", visit.field("patient"), "--site", visit.party.name, *unseen
