import json

import numpy as np
import pytest

from secure_fl.planning.apart import stands_apart
from secure_fl.planning.plan import plan_from
from secure_fl.planning.report import FILE, PAGE, write_survey
from secure_fl.planning.tally import Channel, tally
from tests.planning.kit import MRI, PICTURE, ct, image, total_of
from tests.studies import open_study

SIDES = (256, 256, 60)


def site(patients, seed, channel=None, size=1.0, shown=0.7, millimetres=1.0):
    """Lesions whose volumes vary tenfold either way, on a grid that is the site's own."""
    rng = np.random.default_rng(seed)
    spacing = millimetres * rng.uniform((0.7, 0.7, 1), (1.4, 1.4, 5))
    volumes = size * rng.lognormal(9, 1.2, patients) * (rng.random(patients) < shown)
    shares = volumes / np.prod(SIDES) / np.prod(spacing / millimetres)
    return [image(SIDES, spacing.tolist(), (channel or ct(),), share) for share in shares]


def told(sites, **settings):
    study = open_study(len(sites), **settings)
    own = [total_of(images, study) for images in sites]
    return [" ".join(stands_apart(sum(own), vector, study)) for vector in own]


def test_ordinary_sites_are_not_told_that_they_stand_apart():
    for seed in range(0, 120, 4):
        sites = [site(patients, seed + index, MRI) for index, patients in enumerate((3, 8, 25, 90))]
        assert told(sites) == [""] * 4


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"channel": MRI}, "values without a unit here, but Hounsfield units"),
        ({"shown": 0}, "None of this site's 30 patients shows 'organ'"),
        ({"size": 0.1}, "times smaller here"),
        ({"millimetres": 0.1}, "times narrower here"),
    ],
)
def test_only_the_odd_site_is_told_and_of_one_thing(odd, words):
    first, *others = told([site(30, 0, **odd), site(30, 1), site(30, 2)])
    assert (words in first, others) == (True, ["", ""])
    assert first.count(" here") <= 1


def test_another_range_of_values_matters_only_under_a_window():
    sites = [site(20, seed, Channel("unstated", top)) for seed, top in enumerate((9000, 5, 6))]
    assert told(sites) == [""] * 3
    assert "times higher" in told(sites, preprocessing={"window": [0, 15]})[0]


def test_fewer_cells_in_a_picture_are_not_smaller_ones():
    def pictures(share, thickness):
        return [image((256, 256), (), (PICTURE,), share, thickness)] * 20

    usual = [pictures(0.3, 8)] * 2
    assert told([pictures(0.03, 8), *usual])[0] == ""
    assert "smaller" in told([pictures(0.03, 3), *usual])[0]


def test_a_class_that_a_site_does_not_label_is_not_missed():
    study = open_study()
    own = tally(([each] for each in site(30, 0, shown=0)), study, labelled=[])
    assert stands_apart(own + total_of(site(60, 1), study), own, study) == []


def test_under_dp_a_site_without_the_studys_ct_units_is_told():
    first, *others = told([site(30, 0, MRI), site(90, 1), site(90, 2)], dp={"epsilon": 3})
    assert ("Hounsfield" in first, others) == (True, ["", ""])


@pytest.mark.parametrize("dp", [None, {"epsilon": 3}])
def test_the_file_is_the_same_at_every_site_and_only_the_page_is_its_own(tmp_path, dp):
    study = open_study(classes=["background", "<b>\x1b"], dp=dp)
    own = [total_of(each, study) for each in (site(30, 0, MRI), site(70, 1), [])]
    said = [write_survey(tmp_path / str(i), sum(own), own[i], study) for i in range(3)]
    assert list(map(len, said)) == [1, 0, 0]
    (text,) = {(tmp_path / str(i) / FILE).read_text() for i in range(3)}
    stored = json.loads(text)
    assert stored["patients"] == 100
    assert stored["plan"] == plan_from(sum(own), study).model_dump(mode="json")
    pages = [(tmp_path / str(i) / PAGE).read_text() for i in range(3)]
    assert ["data stands apart" in page for page in pages] == [True, False, False]
    assert not any("<b>\x1b" in page or "\x1b" in page for page in pages)
