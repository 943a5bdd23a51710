import pytest
import torch

from secure_fl.crypto.identity import Identity
from secure_fl.errors import ConfigError, InputError
from secure_fl.federation.codes import Code, Refusal
from secure_fl.federation.meanings import MEANINGS
from secure_fl.jobs import site_job
from secure_fl.storage.home import site_home
from secure_fl.storage.new_identity import create_identity
from tests.federation.harness import Rig, amend_policy, make_homes
from tests.gate.driver import admit_at
from tests.studies import TINY_UNET, tiny_study

DP = {"epsilon": 4}
STRICT = {"require_dp": True, "epsilon_cap": 4}
SWAPPED = [["site-a", "site-b", "site-d"], ["site-c", "site-e", "site-f"]]


LOOSENING = [
    ({"dp": {"epsilon": 4.1}}, "policy_epsilon_cap"),
    ({"at": {0: {"dp": {"epsilon": 9}}}}, "policy_epsilon_cap"),
    ({"dp": DP | {"delta": 1e-2}}, "policy_delta_cap"),
    ({"dp": DP | {"each_image_is_a_patient": True}}, "policy_patients"),
    ({"dp": DP | {"noise": "shared"}}, "policy_shared_noise"),
    ({"dp": None}, "policy_require_dp"),
    ({"cohort_size": 1, "allow_peer_visibility": True}, "policy_smallest_cohort"),
    ({"cohorts": SWAPPED}, "policy_roster"),
    ({"at": {0: {"name": "site-z"}}}, "policy_roster"),
    ({"sites": 7}, "policy_roster"),
    ({"model": {"backbone": "their.module:factory"}}, "policy_model_code"),
    ({"training": {"loss": "monai.losses:DiceLoss"}}, "policy_model_code"),
    ({"training": {"transforms": "their.module:transforms"}}, "policy_model_code"),
    ({"training": {"metrics": ["their.module:metric"]}}, "policy_model_code"),
    ({"at": {1: {"role": "test_only"}}}, "policy_roster"),
    ({"model": TINY_UNET | {"weights": "elsewhere.safetensors"}}, "policy_model_weights"),
    ({"at": {3: {"fault": "noise"}}}, "simulation_only"),
    ({"absence": "continue"}, "policy_allow_absence"),
    ({"seed": 1}, "policy_configurations"),
]


@pytest.mark.parametrize(("job", "code"), LOOSENING)
def test_a_job_cannot_loosen_the_policy(job, code):
    approved = tiny_study(6, dp=DP)
    make_homes(approved, **STRICT, configurations=(approved.digest().hex(),))
    admit_at("site-a", approved)
    with pytest.raises(Refusal) as refusal:
        admit_at("site-a", tiny_study(**{"sites": 6, "dp": DP} | job))
    assert refusal.value.code == code


def test_a_site_that_only_tests_needs_neither_dp_nor_cohort_mates():
    config = tiny_study(4, at={0: {"role": "test_only"}})
    make_homes(config, **STRICT, smallest_cohort=3)
    admit_at("site-a", config)
    with pytest.raises(Refusal) as refusal:
        admit_at("site-b", config)
    assert refusal.value.code == "policy_require_dp"


def test_every_policy_code_is_tried():
    tried = {code for _, code in LOOSENING} | {"policy_file", "policy_budget"}
    assert tried >= {code for code in MEANINGS if code.startswith("policy_")}


@pytest.mark.parametrize("fault", ["missing", "unreadable", "another site's"])
def test_a_site_without_its_own_valid_policy_takes_no_job(fault):
    make_homes(tiny_study())
    path = site_home("site-a") / "policy.yaml"
    path.unlink()
    if fault != "missing":
        other = (site_home("site-b") / "policy.yaml").read_text()
        path.write_text("roster: [" if fault == "unreadable" else other)
    with pytest.raises(Refusal) as refusal:
        admit_at("site-a", tiny_study())
    assert refusal.value.code == "policy_file"


def test_a_cap_forbids_training_without_dp():
    make_homes(tiny_study(), require_dp=False, epsilon_cap=4)
    with pytest.raises(Refusal) as refusal:
        admit_at("site-a", tiny_study())
    assert refusal.value.code == "policy_require_dp"


def test_a_site_may_approve_single_configurations_and_model_code():
    config = tiny_study(model={"backbone": "our.module:factory"})
    make_homes(config, configurations=(config.digest().hex(),), model_code=("our.module:factory",))
    admit_at("site-a", config)
    with pytest.raises(Refusal) as refusal:
        admit_at("site-a", config.model_copy(update={"seed": 1}))
    assert refusal.value.code == "policy_configurations"


def test_a_refusal_names_the_site_and_the_term_and_nothing_is_trained(tmp_path):
    policies, rig = make_homes(tiny_study()), Rig(tmp_path / "out")
    amend_policy(policies["site-b"], smallest_cohort=4)
    with pytest.raises(ConfigError, match=r"site site-b refuses the study.*`smallest_cohort`"):
        rig.run(tiny_study())
    assert not any(each.at("contribute") for each in rig.exchanges)


def test_the_policy_and_not_the_job_says_where_the_data_is(tmp_path):
    make_homes(tiny_study())
    job = tiny_study(rounds=1, at={0: {"data": "/no/such/folder"}})
    assert Rig(tmp_path / "out").run(job).rounds_completed == 1


def test_a_real_run_refuses_simulation_settings_before_it_makes_anything(tmp_path):
    config = tiny_study(at={0: {"shift": "blur"}, 2: {"fault": "nan"}})
    with pytest.raises(ConfigError, match=r"sites\[0\]\.shift, sites\[2\]\.fault: for simulations"):
        Rig(tmp_path / "out").run(config)
    assert not (tmp_path / "out").exists()


def test_a_site_without_an_identity_is_told_to_make_one(tmp_path):
    with pytest.raises(InputError, match=r"site-a has no usable identity.*keygen"):
        Rig(tmp_path / "out").run(tiny_study())


def replace_key(policy):
    (site_home(policy.site) / "identity.key").unlink()
    return create_identity(site_home(policy.site))


def wrong_key(policy):
    replace_key(policy)


def key_that_only_it_has_pinned(policy):
    amend_policy(policy, roster=policy.roster | {policy.site: replace_key(policy)})


def wrong_roster(policy):
    amend_policy(policy, roster=policy.roster | {"site-b": str(Identity.generate().public)})


@pytest.mark.parametrize("mistake", [wrong_key, key_that_only_it_has_pinned, wrong_roster])
@pytest.mark.parametrize("site", ["site-a", "site-c"])
def test_a_wrong_key_or_roster_stops_before_round_one_and_names_the_site(tmp_path, mistake, site):
    mistake(make_homes(tiny_study())[site])
    rig = Rig(tmp_path / "out")
    with pytest.raises(ConfigError, match=f"^site '?{site}"):
        rig.run(tiny_study())
    assert not any(each.at("contribute") for each in rig.exchanges)


def test_wrong_initial_weights_stop_before_round_one_and_name_the_site(tmp_path, monkeypatch):
    seeds, build = iter([1, 0, 0]), site_job.build_network

    def build_with_the_next_seed(config):
        return build(config.model_copy(update={"seed": next(seeds)}))

    monkeypatch.setattr(site_job, "build_network", build_with_the_next_seed)
    rig = Rig(tmp_path)
    with pytest.raises(ConfigError, match="site 'site-a' has other initial weights"):
        rig.simulate(tiny_study())
    assert not any(each.at("contribute") for each in rig.exchanges)


def test_running_out_of_gpu_memory_has_its_own_code(tmp_path):
    def learners(*_, **__):
        raise torch.OutOfMemoryError

    with pytest.raises(Exception, match="site-a ran out of memory"):
        Rig(tmp_path, learners=learners).simulate(tiny_study())


def test_every_code_is_explained_to_the_operator_and_in_the_manual(request):
    manual = (request.config.rootpath / "docs" / "recovery.md").read_text()
    codes = set(Code.__args__) - {"ok"}
    assert set(MEANINGS) == codes
    assert not [code for code in codes if f"`{code}`" not in manual and "policy_" not in code]


@pytest.mark.parametrize(
    ("dp", "role", "terms"),
    [
        (DP, "train_and_test", STRICT),
        (DP, "train_and_test", STRICT | {"each_image_is_a_patient": True}),
        (DP, "test_only", STRICT),
        (None, "train_and_test", {}),
    ],
)
def test_a_layout_needs_the_operators_approval(dp, role, terms):
    layout = {"image": "another-study/{image}", "label": "another-study/{label}"}
    job = tiny_study(4, dp=dp, at={0: {"layout": layout, "role": role}})
    policy = make_homes(job, **terms)["site-a"]
    with pytest.raises(Refusal) as refusal:
        admit_at("site-a", job)
    assert refusal.value.code == "policy_configurations"
    assert "`layout`" in MEANINGS[refusal.value.code].text
    admit_at("site-b", job)
    amend_policy(policy, configurations=(job.digest().hex(),))
    admit_at("site-a", job)
