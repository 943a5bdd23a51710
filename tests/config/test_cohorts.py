import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from secure_fl.config.grouping import in_order
from secure_fl.config.study import StudyConfig


def study(sites, **settings):
    listed = [{"name": name, "data": "phantom:0"} for name in sites]
    return StudyConfig(classes=["a", "b"], image_size=[16, 16], sites=listed, **settings)


def test_leftover_sites_enlarge_the_first_cohorts():
    assert study("abcdefg").cohort_members == (tuple("abcd"), tuple("efg"))


@given(st.integers(1, 200), st.integers(1, 30))
def test_cohorts_partition_the_sites_in_order(count, size):
    names = [str(i) for i in range(count)]
    cohorts = in_order(names, size)
    assert [name for cohort in cohorts for name in cohort] == names
    assert min(map(len, cohorts)) >= min(size, count)


@pytest.mark.parametrize(
    ("sites", "settings"),
    [
        ("ab", {}),
        ("ab", {"cohort_size": "all"}),
        ("abcd", {"cohort_size": 2}),
        ("abcd", {"cohorts": [["a", "b", "c"], ["d"]]}),
    ],
)
def test_cohorts_that_show_an_update_need_consent(sites, settings):
    with pytest.raises(ValidationError, match=r"work out a site's update.*allow_peer_visibility"):
        study(sites, **settings)
    assert study(sites, allow_peer_visibility=True, **settings).cohort_members


@pytest.mark.parametrize(
    ("cohorts", "cause"),
    [(["abc"], "'d' is in 0"), (["abc", "bcd"], "'b' is in 2"), (["abcdx"], "'x' is not in")],
)
def test_named_cohorts_hold_every_site_once(cohorts, cause):
    with pytest.raises(ValidationError, match=cause):
        study("abcd", cohorts=[list(cohort) for cohort in cohorts])


def test_digest_covers_what_is_learned_and_not_where_it_runs():
    assert study("abc", engine="in_process").digest() == study("abc").digest()
    assert study("abc", rounds=3).digest() != study("abc").digest()


def test_more_sites_than_the_protocol_allows_are_refused():
    with pytest.raises(ValidationError, match="513 are listed, and a study holds at most 512"):
        study([f"site-{number}" for number in range(513)])
