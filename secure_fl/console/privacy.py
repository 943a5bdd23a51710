"""The privacy officer's page: the budget, the terms, and all that has left."""

from secure_fl.audit.disclosure import JOURNAL_LIMIT
from secure_fl.console.budget import budgets
from secure_fl.console.runs import departures
from secure_fl.console.standing import read_run, run_folders
from secure_fl.console.terms import standing
from secure_fl.console.visits import Page, Visit
from secure_fl.operations.studies import list_studies, partners
from secure_fl.storage.policy import POLICY
from secure_fl.storage.policy_file import load_terms


def page(visit: Visit) -> Page:
    home = visit.folder
    terms, known = load_terms(home), list_studies(home)
    runs = [read_run(home, key, folder, known) for key, folder in run_folders(home)]
    context = {
        "budgets": budgets(home, terms),
        "terms": list(standing(terms)),
        "policy": home / POLICY,
        "runs": [(run, departures(run.log)) for run in runs],
        "journal_limit": JOURNAL_LIMIT,
        "enrolled": any(each.coordinator for each in known),
        "partners": partners(home),
    }
    return Page("privacy.html", context)
