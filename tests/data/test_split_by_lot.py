"""Under DP, a patient's side depends on nobody else."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from secure_fl.data.cases import Concerns
from secure_fl.data.layouts.roles import deal_by_role
from secure_fl.data.layouts.split import KeptSplit, Patient
from tests.federation.harness import Rig, write_images
from tests.studies import tiny_study

STUDY = tiny_study(dp={"epsilon": 8}, at={0: {"data": "scans"}})
SIDES = st.sampled_from([None, "train", "val", "test"])
PATIENTS = st.builds(Patient, st.text("abc123", min_size=1), st.integers(0, 2), SIDES)


def dealt(patients):
    return deal_by_role(STUDY, STUDY.sites[0], patients, KeptSplit(), Concerns())


@given(st.lists(PATIENTS, min_size=2, unique_by=lambda patient: patient.key))
def test_removing_a_patient_moves_nobody_else(patients):
    assert dealt(patients[1:]).items() < dealt(patients).items()


def test_the_lots_keep_to_the_shares():
    counts = Counter(dealt([Patient(str(n), 0, None) for n in range(4000)]).values())
    assert [round(counts[side] / 200) for side in ("train", "val", "test")] == [14, 3, 3]


def test_a_site_whose_lots_all_say_train_is_warned_and_ends_with_its_models(tmp_path):
    sides = dealt([Patient(f"p{n}", 0, None) for n in range(1, 9)])
    data = write_images(tmp_path / "data", [key for key in sides if sides[key] == "train"])
    config = tiny_study(rounds=1, dp={"epsilon": 8, "steps": 1}, at={0: {"data": data}})
    (rig := Rig(tmp_path / "run", learners=None)).simulate(config)
    home = rig.site("site-a")
    assert (home / "model").is_dir() and (home / "in-house").is_dir()
    assert "which leaves val, test empty" in (home / "site.log").read_text().replace("'", "")
