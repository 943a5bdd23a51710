"""A console in this process, and a visitor who has its link."""

import re

import requests

import secure_fl
from secure_fl.config.study import StudyConfig
from secure_fl.console.parties import parties_in
from secure_fl.console.server import listen, serving
from secure_fl.network.proposals import Proposal
from secure_fl.site.coordinators import add_coordinator, keep_proposal
from secure_fl.storage.home import site_home
from tests.audit.kit import Page
from tests.network.consortium import study_of
from tests.network.kit import until

NAMES = "north", "south", "lakeside"
COORDINATOR = "https://coordinator.invalid"
"""Only ever stored and shown. No test that uses it asks a coordinator."""


def console(stack, folder):
    return stack.enter_context(serving(folder, stack.enter_context(listen(0))))


class Visitor:
    """Sends what a browser would. Pages are named relative to the party's first."""

    def __init__(self, stack, folder):
        self.guard, self.session = console(stack, folder), stack.enter_context(requests.Session())
        self.session.get(self.guard.link)
        self.base = f"{self.guard.origin}{self.guard.root}{parties_in(folder)[0].key}/"

    def get(self, page=""):
        return self.session.get(self.base + page)

    def text(self, page=""):
        return words(self.get(page))

    def post(self, page, **form):
        """Return the words of the page that reports on the action, once that has ended."""
        headers = {"Origin": self.guard.origin}
        report = self.session.post(self.base + page, form, headers=headers)
        if report.history:
            until(lambda: "You may leave this page" not in self.session.get(report.url).text)
            report = self.session.get(report.url)
        return words(report)

    def approval_form(self, study, dataset="scans"):
        shown = re.search(r'name="shown" value="(\w+)"', self.get(f"studies/{study.hash}").text)
        return {"shown": shown[1], "phrase": study.phrase, "dataset": dataset}


def words(response):
    return " ".join(Page(response.text.partition("</head>")[2]).text.split())


def propose(names=NAMES, **settings):
    """Leave a proposal in the first site's home, as its service does, and return it."""
    fields = study_of(*names, **settings).model_dump()
    for site in fields["sites"]:
        site["key"] = secure_fl.keygen(site["name"]).partition(": ")[2]
    proposal = Proposal.of(StudyConfig.model_validate(fields), names[0])
    add_coordinator(site_home(names[0]), COORDINATOR, None, "")
    keep_proposal(site_home(names[0]), COORDINATOR, proposal)
    return state_of(proposal.study, names[0])


def state_of(study, site="north"):
    return next(s for s in secure_fl.studies(site=site, fetch=False) if s.hash == study)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
