"""What each release stored still opens. Never regenerate an archive to make these pass."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import secure_fl
from secure_fl.cli.main import main
from secure_fl.storage.chain import JOURNAL
from secure_fl.storage.site_state import read_site_state
from tests.releases.keep import outputs

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def read(path):
    return json.loads(path.read_text())


def pinned_hash(stored):
    lines = (stored / "run/sites/site-a" / JOURNAL).read_text().splitlines()
    return next(e["digest"] for e in map(json.loads, lines) if e["event"] == "pinned")


def test_every_release_has_a_stored_run():
    released = {"0.1.0", "0.2.0", *[secure_fl.__version__] * (".dev" not in secure_fl.__version__)}
    assert released <= {path.name.removesuffix(".tar.xz") for path in ARCHIVES}


def test_the_run_knows_the_hash_that_sites_pinned(stored):
    assert read_site_state(stored / "run/sites/site-a").hashes == (pinned_hash(stored),)


LATER_RELEASE = """
from secure_fl.cli.main import main
raise SystemExit(main(["audit", "run", "--plan", "plan", "--no-leakage"]))
"""


def test_a_new_setting_in_every_section_leaves_the_stored_run_and_plan_valid(stored):
    package = shutil.copytree(Path(secure_fl.__file__).parent, stored / "secure_fl")
    for module in package.glob("config/*.py"):
        section = r'\(Section\):\n    """.*"""\n'
        module.write_text(re.sub(section, r"\g<0>    later: int = 1\n", module.read_text()))
    command = [sys.executable, "-c", LATER_RELEASE]
    done = subprocess.run(command, cwd=stored, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_plan_whose_settings_were_edited_is_refused(stored):
    plan = read(stored / "plan/plan.json")
    plan["settings"]["rounds"] += 1
    (stored / "plan/plan.json").write_text(json.dumps(plan))
    assert main(["audit", str(stored / "run"), "--plan", str(stored / "plan")]) == 2


def test_journals_ledgers_and_plan_pass_the_audit(stored):
    run, plan = str(stored / "run"), str(stored / "plan")
    assert main(["audit", run, "--plan", plan, "--no-leakage"]) == 0


def test_the_model_gives_the_same_outputs(stored):
    results = outputs(stored / "run/sites/site-a/model", stored / "scan.png")
    assert results == pytest.approx(read(stored / "outputs.json"), abs=1e-4)


def test_sites_resume_from_their_identities_policies_ledgers_and_checkpoints(stored):
    run, before = stored / "run", read(stored / "run/summary.json")
    # As if the driver had died just before the end.
    (run / "run.json").write_text(json.dumps(read(run / "run.json") | {"status": "running"}))
    (run / "summary.json").unlink()
    after = secure_fl.simulate(stored / "study.yaml", out=run, resume=True, progress=False)
    for name, site in after.sites.items():
        assert site.rounds == before["rounds_completed"]
        assert site.epsilon == pytest.approx(before["sites"][name]["epsilon"], abs=0.02)
        assert site.metrics["dice"] == pytest.approx(before["sites"][name]["dice"], abs=0.005)
