"""Under `run`, a study's local weights have a path on the head, and each site has its own copy."""

import shutil

import pytest

from secure_fl.errors import ConfigError
from secure_fl.federation.codes import Refusal
from secure_fl.storage.home import site_home
from tests.federation.harness import Rig, amend_policy, make_homes
from tests.gate.driver import admit_at
from tests.models.studies import TINY_MONAI, save_monai
from tests.studies import tiny_study


def test_each_site_loads_its_own_copy_and_a_different_one_stops_the_study(tmp_path):
    save_monai("unet", saved := tmp_path / "saved.safetensors", out_channels=2)
    model = {"backbone": "unet", "arguments": TINY_MONAI["unet"]}
    config = tiny_study(rounds=1, channels=3, model=model | {"weights": "/head/unet.safetensors"})
    for site, policy in make_homes(config).items():
        copy = shutil.copy(saved, site_home(site) / "unet.safetensors")
        amend_policy(policy, model_weights=(str(copy),))
    assert Rig(tmp_path / "same").run(config).rounds_completed == 1
    (other := tmp_path / "unet.safetensors").write_bytes(saved.read_bytes()[:-4] + bytes(4))
    amend_policy(policy, model_weights=(str(other),))
    with pytest.raises(ConfigError, match=r"site-c.*initial weights"):
        Rig(tmp_path / "different").run(config)


@pytest.mark.parametrize(
    ("asked", "listed"),
    [
        ("/head/medsam", ("/srv/sam",)),
        ("/head/medsam", ("/srv/a/medsam", "/srv/b/medsam")),
        ("/head/medsam", ("owner/medsam",)),
        ("owner/medsam", ("/srv/medsam",)),
    ],
)
def test_only_one_listed_path_of_the_same_name_stands_for_local_weights(asked, listed):
    config = tiny_study(model={"weights": asked})
    make_homes(config, model_weights=listed)
    with pytest.raises(Refusal) as refusal:
        admit_at("site-a", config)
    assert refusal.value.code == "policy_model_weights"
