import pytest

from secure_fl.errors import ConfigError
from secure_fl.federation.amendment import check_resumable
from secure_fl.federation.resumed import resumed
from tests.studies import tiny_study


def test_what_the_file_leaves_open_comes_from_the_stored_run():
    stored = tiny_study(
        seed=7,
        fca={"tailoring": 0},
        training={"steps": 2, "augmentation": {"zoom": 0.3}},
        at={1: {"shift": "blur"}},
    )
    stated = tiny_study(training={"augmentation": {"rotation": 10}})
    assert resumed(stored, stated) == stored


def test_only_what_the_file_states_is_named_as_changed():
    stored = tiny_study(seed=7, fca={"tailoring": 0})
    with pytest.raises(ConfigError, match=r"began: `gamma` was 1\.0 and is now 0\.5\. Undo"):
        check_resumable(stored, resumed(stored, tiny_study(gamma=0.5)))


def test_a_stated_mapping_replaces_the_stored_one():
    stored = tiny_study(at={0: {"label_map": {0: "background", 1: "organ"}}})
    stated = tiny_study(at={0: {"label_map": {1: "organ"}}})
    assert resumed(stored, stated).sites[0].label_map == {1: "organ"}


def test_dp_is_kept_by_silence_and_can_be_neither_added_nor_removed():
    private, plain = tiny_study(dp={"epsilon": 3}), tiny_study()
    assert resumed(private, plain) == private
    for stored, stated in (private, tiny_study(dp=None)), (plain, private):
        with pytest.raises(ConfigError, match="`dp` was"):
            check_resumable(stored, resumed(stored, stated))


def test_placement_and_rehearsal_never_come_from_the_stored_run():
    stored = tiny_study(rehearsal=True, tensorboard=True, at={0: {"resources": {"cpus": 1}}})
    assert resumed(stored, tiny_study(patients=9)) == tiny_study(patients=9)


def test_an_added_site_is_not_held_to_the_stored_list_of_cohorts():
    stored = tiny_study(cohorts=[["site-a", "site-b", "site-c"]])
    amendment = check_resumable(stored, resumed(stored, tiny_study(4, cohort_size="all")))
    assert amendment.added == ("site-d",)
