from pathlib import Path

import pytest

from secure_fl.errors import InputError
from secure_fl.storage.home import IDENTITY, load_identity, site_home
from secure_fl.storage.new_identity import create_identity
from secure_fl.storage.policy import POLICY, PolicyError
from secure_fl.storage.policy_file import load_policy, write_policy_template


def test_an_identity_is_private_and_is_never_replaced(tmp_path):
    key = create_identity(tmp_path / "a")
    assert (tmp_path / "a" / IDENTITY).stat().st_mode & 0o777 == 0o600
    with pytest.raises(InputError, match="already has an identity"):
        create_identity(tmp_path / "a")
    assert str(load_identity(tmp_path / "a").public) == key


def test_a_key_that_others_can_read_is_refused(tmp_path):
    create_identity(tmp_path)
    (tmp_path / IDENTITY).chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        load_identity(tmp_path)


def test_a_home_is_outside_the_working_folder_by_default(monkeypatch):
    monkeypatch.delenv("SECURE_FL_HOME", raising=False)
    assert site_home("a") == Path.home() / ".secure-fl" / "a"


def edited_template(folder, *edits):
    write_policy_template(folder, "a", create_identity(folder))
    text = (folder / POLICY).read_text()
    for old, new in [("data: null", "data: scans"), *edits]:
        assert old in text
        text = text.replace(old, new)
    (folder / POLICY).write_text(text)


def test_the_template_is_cautious_and_needs_only_the_data(tmp_path):
    edited_template(tmp_path, ("1.0e-5", "1e-6"))
    write_policy_template(tmp_path, "a", "never written over")
    policy = load_policy(tmp_path)
    assert (policy.require_dp, policy.share_metrics, policy.smallest_cohort) == (True, False, 3)
    assert (policy.data, policy.delta_cap) == (str(tmp_path / "scans"), 1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("data: scans", "data: null", "data"),
        ("data: scans", "data: ~no-such-user/scans", "names no user"),
        ("epsilon_cap", "epsilon_cop", "epsilon_cop"),
        ("epsilon_cap: 8", "epsilon_cap: .inf", "epsilon_cap"),
        ("epsilon_cap: 8", "epsilon_cap: 8\nepsilon_cap: 80", "twice"),
        ("epsilon_cap: 8", 'epsilon_cap: !!int ""', "has no value"),
        ("epsilon_cap: 8", "epsilon_cap: !!bool x", "Write a number"),
        ("epsilon_cap: 8", "epsilon_cap: !!timestamp x", "tag"),
        pytest.param(
            "epsilon_cap: 8", f"epsilon_cap: {'1:' * 400}1.5", "Write a number", id="base 60"
        ),
        ("ed25519:", "ed25519:zz", r"roster\.a: not a public key"),
        ('- ["a"]', '- ["a", "b"]', "exactly once"),
        ('site: "a"', 'site: "b"', "lacks 'b'"),
        ("version: 1", "version: 2", "Upgrade"),
        ("roster:", "roster: [", "line"),
        ("smallest_cohort: 3", "smallest_cohort: yes", "cannot be 'yes'. Write a whole number"),
        ("epsilon_cap: 8", "epsilon_cap:", r"epsilon_cap: has no value.*line \d+"),
        ("smallest_cohort: 3", "smallest_cohort: 0x4", "Write a whole number"),
        ("smallest_cohort: 3", "smallest_cohort: 4.000", "Write a whole number"),
        ("require_dp: true", "require_dp: 0", "require_dp: cannot be '0'. Write `true` or `false`"),
        ("share_metrics: false", "share_metrics: y", "Write `true` or `false`"),
        ("epsilon_cap: 8", "epsilon_cap: true", "Write a number"),
        ("epsilon_cap: 8", "epsilon_cap: 1:30", "Write a number"),
        ("configurations: []", "configurations: [abc]", "is not a hash"),
        ('site: "a"', 'site: "../a"', "Use up to 63 letters"),
    ],
)
def test_a_mistake_in_the_policy_is_named(tmp_path, old, new, message):
    edited_template(tmp_path, (old, new))
    with pytest.raises(PolicyError, match=f"(?s)policy.yaml: .*{message}"):
        load_policy(tmp_path)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("epsilon_cap", "010", 10),
        ("epsilon_cap", "1_0", 10),
        ("epsilon_cap", "null", None),
        ("smallest_cohort", "4.0", 4),
        ("smallest_cohort", '"4"', 4),
        ("require_dp", "no", False),
        ("share_metrics", "On", True),
        ("configurations", f"[{'1' * 64}, {'1E' * 32}]", ("1" * 64, "1e" * 32)),
    ],
)
def test_a_value_in_the_policy_means_what_its_writer_meant(tmp_path, key, written, value):
    edited_template(tmp_path, (f"\n{key}:", f"\n{key}: {written} #"))
    assert getattr(load_policy(tmp_path), key) == value


@pytest.mark.parametrize("name", ["no", "101", "007", "1e3", "null", "2024-01-01"])
def test_a_sites_name_stays_text_without_quotes(tmp_path, name):
    edited_template(tmp_path, ('"a"', name))
    policy = load_policy(tmp_path)
    assert (policy.site, list(policy.roster), policy.cohorts) == (name, [name], ((name,),))
