"""Runs that release 0.2.0 began go on under this one. Never regenerate the archive.

That release made them on generated images. Only the file of `private` has `version: 2`.

    private    a simulation under DP, killed in round 2 when site-a and site-b had trained
    voted      a simulation of `fca_binary`, killed when only site-a had adopted the local units
    joined     `coordinate` and `join` under DP, killed in round 2 when site-a and site-b had paid
               and uploaded
    finished   `coordinate` and `join` without DP, to the end of their two rounds
"""

import contextlib
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import secure_fl
from secure_fl.config.load import load_config
from secure_fl.errors import ConfigError, InputError
from secure_fl.network.bodies import Offer
from secure_fl.privacy.ledger import read_ledger
from secure_fl.site.enrolment import Enrolment
from secure_fl.storage.home import site_home
from secure_fl.storage.policy_file import load_policy
from secure_fl.storage.run_state import read_run_state
from secure_fl.storage.summary import read_summary
from tests.federation.harness import Rig, amend_policy, entries, run_folder

SITES = ("site-a", "site-b", "site-c")


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def unpacked(name):
        with tarfile.open(Path(__file__).parent / "unfinished" / "0.2.0.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / name / "homes"))
        return tmp_path / name

    return unpacked


def charges(home):
    return read_ledger(home / "ledger").entries


def rounds_paid(home):
    return [entry.round for entry in charges(home) if entry.release.kind == "gradients"]


def resume_with_commands(folder, *options):
    """Run `coordinate --resume` and every site's `join`, each as a process, to their end."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    study, out = folder / "study.yaml", folder / "coordinator"
    commands = [["coordinate", study, "--out", out, "--listen", address, "--resume"]]
    commands += [["join", study, "--site", s, "--coordinator", f"http://{address}"] for s in SITES]
    with contextlib.ExitStack() as stack:
        parties = []
        for command in commands:
            arguments = [sys.executable, "-m", "secure_fl", *command, *options]
            parties.append(stack.enter_context(subprocess.Popen(arguments)))
            stack.callback(parties[-1].kill)
        for party in reversed(parties):
            assert party.wait(600) == 0
    return read_summary(out)


def assert_every_record_passes_the_audit(folder):
    (extracts := folder / "extracts").mkdir()
    for site in SITES:
        assert secure_fl.audit_run(site_home(site), leakage=False).passed
        secure_fl.make_extract(run_folder(site), extracts / site)
    assert secure_fl.audit_run(folder / "coordinator", extracts=extracts, leakage=False).passed


def test_a_private_simulation_resumes_with_its_ledgers(unpack):
    folder = unpack("private")
    rig = Rig(folder / "run")
    before = {site: charges(rig.site(site)) for site in SITES}
    assert [rounds_paid(rig.site(site)) for site in SITES] == [[1, 2], [1, 2], [1]]
    summary = rig.simulate(load_config(folder / "study.yaml"), resume=True)
    assert rig.skipped == {2: (), 3: ()}
    for site in SITES:
        assert charges(rig.site(site))[: len(before[site])] == before[site]
        assert rounds_paid(rig.site(site)) == [1, 2, 3]
        assert 7.9 < summary.sites[site].epsilon <= 8
    assert secure_fl.audit_run(rig.out, leakage=False).passed


def test_every_site_adopts_the_local_units_that_one_had_adopted(unpack):
    folder = unpack("voted")
    rig = Rig(folder / "run")
    (adopted,) = entries(rig.site("site-a"), "mask_adopted")
    summary = rig.simulate(load_config(folder / "study.yaml"), resume=True)
    assert rig.skipped == {2: (), 3: ()}
    shared = {site.shared_parameters for site in summary.sites.values()}
    assert shared == {adopted["shared_parameters"]}
    assert secure_fl.audit_run(rig.out, leakage=False).passed


def test_a_file_without_a_version_keeps_the_defaults_that_its_run_began_with(unpack):
    folder = unpack("voted")
    study, rig = folder / "study.yaml", Rig(folder / "run")
    assert load_config(study).training.foreground_share == 0.5
    with pytest.raises(ConfigError, match=r"began: `seed` was 0 and is now 1\. Undo"):
        rig.simulate(load_config(study, ["seed=1"]), resume=True)
    rig.simulate(load_config(study), resume=True)
    assert read_run_state(rig.out).config.training.foreground_share == 0


def test_hospitals_resume_with_their_ledgers_and_no_new_approval(unpack):
    folder = unpack("joined")
    homes = [site_home(site) for site in SITES]
    before = [(charges(home), load_policy(home)) for home in homes]
    assert [rounds_paid(home) for home in homes] == [[1, 2], [1, 2], [1]]
    summary = resume_with_commands(folder)
    assert {(site.rounds, site.lost_rounds) for site in summary.sites.values()} == {(3, 0)}
    for home, (paid, policy) in zip(homes, before, strict=True):
        assert (charges(home)[: len(paid)], load_policy(home)) == (paid, policy)
        assert rounds_paid(home) == [1, 2, 3]
        # The site still knows the run, now that this release has rewritten its records.
        enrolment = Enrolment(home.name, load_config(folder / "study.yaml"), home).resuming()
        enrolment.admit()
        assert (enrolment.current().stage, enrolment.config.preprocessing.bits) == ("finished", 32)
    assert_every_record_passes_the_audit(folder)


def test_an_old_approval_covers_no_other_run_or_settings_and_can_be_taken_back(unpack):
    folder = unpack("joined")
    study, out = folder / "study.yaml", folder / "coordinator"
    with pytest.raises(ConfigError, match="must be approved again"):
        Rig(folder / "second").run(read_run_state(out).config)
    with pytest.raises(ConfigError, match="not approved"):
        Rig(out).run(load_config(study, ["training.batch_size=1"]), resume=True)
    amend_policy(load_policy(site_home("site-b")), configurations=("0" * 64,))
    with pytest.raises(ConfigError, match=r"site-b refuses .* not approved"):
        Rig(out).run(load_config(study), resume=True)


def test_a_site_that_resumes_says_why_it_refuses_a_new_run_of_its_file(unpack):
    folder, other = unpack("joined"), "20990101-000000-00000000"
    config = load_config(folder / "study.yaml")
    enrolment = Enrolment("site-a", config, site_home("site-a")).resuming()
    with pytest.raises(ConfigError, match=r"`preprocessing\.bits` was 32 and is now 16"):
        enrolment.check(Offer(release="0", study=config.digest().hex(), run=other))
    with pytest.raises(InputError, match="--new-run"):
        enrolment.check(Offer(release="0", study=enrolment.study, run=other))


def test_an_unfinished_run_keeps_its_data_whatever_is_approved_after_it(unpack):
    config, home = load_config(unpack("joined") / "study.yaml"), site_home("site-a")
    enrolment, policy = Enrolment("site-a", config, home), load_policy(home)
    first = enrolment.resuming().admit()[1]
    secure_fl.approve(config.model_copy(update={"seed": 5}), site="site-a", data="phantom:9")
    assert enrolment.resuming().admit()[1] == first
    # This is what approving a second study did to the policy in 0.2.0.
    amend_policy(policy, data="phantom:9", configurations=(*policy.configurations, "0" * 64))
    with pytest.raises(InputError, match="its own data again"):
        enrolment.resuming().admit()
    secure_fl.approve(config, site="site-a")
    assert enrolment.resuming().admit()[1].data == first.data


def test_a_finished_runs_file_is_a_new_study_once_it_is_approved_again(unpack):
    config = load_config(unpack("finished") / "study.yaml")
    enrolment = Enrolment("site-a", config, site_home("site-a"))
    assert enrolment.resuming().current().stage == "finished"
    secure_fl.approve(config, site="site-a")
    assert (enrolment.resuming().config, enrolment.resuming().current()) == (config, None)


def test_a_finished_run_takes_more_rounds_once_they_are_approved(unpack):
    folder = unpack("finished")
    study, out = folder / "study.yaml", folder / "coordinator"
    with pytest.raises(ConfigError, match="not approved"):
        Rig(out).run(load_config(study, ["rounds=3"]), resume=True)
    for site in SITES:
        secure_fl.approve(study, site=site, overrides={"rounds": 3})
    summary = resume_with_commands(folder, "--set", "rounds=3")
    assert {site.rounds for site in summary.sites.values()} == {3}
    assert read_run_state(out).config.tailoring_rounds == 0
    assert_every_record_passes_the_audit(folder)
