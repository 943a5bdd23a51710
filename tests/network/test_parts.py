import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from secure_fl.coordinator.spool import Spool
from secure_fl.network.bodies import PartList
from secure_fl.network.limits import PART_BYTES
from secure_fl.network.parts import assemble, cut, list_parts

SIZES = st.sampled_from([0, 1, 100, PART_BYTES - 1, PART_BYTES, PART_BYTES + 1, 2 * PART_BYTES])


@given(sizes=st.lists(SIZES, max_size=4))
def test_parcel_survives_cutting_and_the_spool_in_any_order(sizes, tmp_path_factory):
    parcel = tuple(bytes([index % 2]) * size for index, size in enumerate(sizes))
    listed, parts = list_parts(parcel), list(cut(parcel))
    assert all(len(part) <= PART_BYTES for part in parts)
    assert assemble(listed, parts) == parcel
    spooled = Spool(tmp_path_factory.mktemp("out") / "spool", 2**24).reserve("north", listed)
    for name, part in reversed(list(zip(listed.parts, parts, strict=True))):
        spooled.write_part(name, part)
    assert not spooled.missing
    assert tuple(spooled) == parcel
    assert [spooled.read_part(name) for name in listed.parts] == parts


def test_parcel_leaves_the_disk_and_the_quota_with_its_last_reference(tmp_path):
    spool = Spool(tmp_path / "spool", 10)
    for _ in range(3):
        spool.reserve("north", list_parts((bytes(10),)))
    assert not list((tmp_path / "spool").iterdir())


def test_list_with_too_few_parts_or_a_path_for_a_name_is_refused():
    for fields in ({"sizes": [5], "parts": []}, {"sizes": [5], "parts": ["../identity.key"]}):
        with pytest.raises(ValidationError):
            PartList.model_validate(fields)
