"""The part of a release's archive that holds the homes of hospitals that joined by invitation.

They ran one study under `serve`, with a survey, shared noise and pooled results. Afterwards one
patient withdrew.
"""

import contextlib
import json
import os
from unittest import mock

import yaml

import secure_fl
from secure_fl.jobs.finish import finish
from tests.network.consortium import Service, enrolled, proposal, until
from tests.network.kit import ThreadJob
from tests.studies import TINY_UNET

SITES = "north", "south", "west"
STUDY = {
    "about": {"title": "A stored study"},
    "classes": ["background", "organ"],
    "model": TINY_UNET,
    "sites": [{"name": name} for name in SITES],
    "rounds": 2,
    "dp": {"epsilon": 4, "steps": 2, "noise": "shared"},
    "results": {},
}


def first_patient(run):
    return json.loads((run / "evaluation.json").read_text())["patients"][0]["patient"]


def join_by_invitation(folder):
    """Returns north's run folder."""
    folder.mkdir()
    (study := folder / "study.yaml").write_text(yaml.safe_dump(STUDY))
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {"SECURE_FL_HOME": str(folder / "homes")}))
        coordinator = enrolled(stack, folder / "coordinator", study)
        for number, site in enumerate(SITES):
            secure_fl.save_dataset("organs", site=site, data=f"phantom:{number}:24")
            secure_fl.approve(proposal(site).hash, site=site, dataset="organs", loosen=True)
            Service(stack, site, lambda: ThreadJob(finish=finish))
        coordinator.future.result(600)
        for site in SITES:
            until(lambda site=site: secure_fl.studies(site=site, fetch=False)[0].finished)
        run = secure_fl.studies(site="north", fetch=False)[0].run
        secure_fl.withdraw(first_patient(run), site="north")
    return run
