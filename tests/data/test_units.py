"""Values have units: PET becomes SUV, and one channel never comes in two units unnoticed."""

import json
import shutil

import numpy as np
import pydicom
import pytest
from pydicom import uid

import secure_fl
from secure_fl.config.study import StudyConfig
from secure_fl.data.formats.channels import read_channels
from secure_fl.data.prepare.intensity import OUTSIDE_WINDOW
from secure_fl.data.prepare.pipeline import examined
from secure_fl.data.prepare.units import units_of
from secure_fl.errors import DataError
from secure_fl.export.predict import load_model
from tests.data.files import concerns, dicom, load, recipe, save, scene, study
from tests.data.scanner import item, organs, scanned
from tests.export.test_export import trained
from tests.export.test_migration import as_format_1

HALF_LIFE = 6600
STORED = np.array([[0, 2500], [5000, 10000]], np.uint16)
"""With 350 MBq in 70 kg, 5,000 Bq/ml is an SUV of 1, and 2,500 after one half-life."""


def pet(tracer=None, **tags):
    """A scan that starts one half-life after the injection. None leaves an attribute out."""

    def stated(attributes):
        return {key: value for key, value in attributes.items() if value is not None}

    dose = {"RadionuclideTotalDose": 3.5e8, "RadionuclideHalfLife": HALF_LIFE}
    dose |= {"RadiopharmaceuticalStartTime": "100000", **(tracer or {})}
    usual = {
        "SOPClassUID": uid.PositronEmissionTomographyImageStorage,
        **{"Modality": "PT", "Units": "BQML", "DecayCorrection": "START", "PatientWeight": 70},
        **{"SeriesDate": "20240301", "SeriesTime": "115000"},
        **{"AcquisitionDate": "20240301", "AcquisitionTime": "120000.5"},
        "RadiopharmaceuticalInformationSequence": [item(**stated(dose))],
    }
    return stated(usual | tags)


def mapping(code, slope, intercept=0):
    unit = item(CodeValue=code, CodingSchemeDesignator="UCUM", CodeMeaning="a unit")
    line = {"RealWorldValueSlope": slope, "RealWorldValueIntercept": intercept}
    mapped = item(MeasurementUnitsCodeSequence=[unit], **line)
    return [item(RealWorldValueMappingSequence=[mapped])]


def taken(path, dims=2, **preprocessing):
    plan = recipe(image_size=[16] * dims, channels=1, preprocessing=preprocessing)
    return examined(read_channels([path], dims), plan)


LATER = {"SeriesTime": "150000"}
BODY = {"Units": "GML", "PatientSize": 1.75, "RescaleSlope": 0.0004}
SUV_OF_2500 = {
    "corrected to the start": (pet(), 1),
    "corrected to the injection": (pet(DecayCorrection="ADMIN"), 0.5),
    "not corrected": (pet(DecayCorrection="NONE", AcquisitionTime="134000"), 2),
    "counted for a half-life": (
        pet(DecayCorrection="NONE", AcquisitionTime="115000", ActualFrameDuration=6600000),
        2 * np.log(2),
    ),
    "a slope": (pet(RescaleSlope=3, RescaleIntercept=0), 3),
    "over midnight": (pet({"RadiopharmaceuticalStartTime": "2300"}, SeriesTime="005000"), 1),
    "a shifted date": (pet({"RadiopharmaceuticalStartDateTime": "19990707100000+0100"}), 1),
    "a long-lived tracer": (
        pet({"RadiopharmaceuticalStartDateTime": "20240227115000", "RadionuclideHalfLife": 259200}),
        1,
    ),
    "a later series time": (pet(**LATER, FrameReferenceTime=600500), 1),
    "megabecquerels and grams": (pet({"RadionuclideTotalDose": 350}, PatientWeight=70000), 1),
    "SUV": (pet(**BODY, PatientWeight=None), 1),
    "by lean mass": (pet(**BODY, SUVType="LBM", PatientSex="M"), 70 / 57.8),
    "by ideal weight": (pet(**BODY, SUVType="IBW", PatientSex="F"), 70 / 66.43),
    "by surface": (pet(**BODY | {"Units": "CM2ML"}), 70000 / 18481),
    "enhanced": (
        pet(
            Units=None,
            DecayCorrection=None,
            DecayCorrectionDateTime="20240301134000",
            SharedFunctionalGroupsSequence=mapping("Bq/ml", 2),
        ),
        4,
    ),
    "mapped": (pet(SharedFunctionalGroupsSequence=mapping("{SUVbw}g/ml", 0.002)), 5),
}


@pytest.mark.parametrize(("tags", "suv"), SUV_OF_2500.values(), ids=SUV_OF_2500)
def test_pet_becomes_suv_by_body_weight(tags, suv, tmp_path):
    scan = taken(dicom(tmp_path / "a.dcm", STORED, **tags))
    assert scan.array[0] == pytest.approx(STORED / 2500 * suv, rel=1e-3)
    assert (units_of(scan), scan.notes) == (("SUV",), ())


@pytest.mark.parametrize(
    ("maker", "tags", "tag", "text", "suv"),
    [
        ("Philips Medical", {"Units": "CNTS"}, 0x70531000, b"0.0008", 2),
        ("Philips Medical", {"Units": "CNTS"}, 0x70531009, b"3 ", 3),
        ("GE MEDICAL SYSTEMS", LATER, 0x0009100D, b"20240301115000.00 ", 1),
        ("SIEMENS", {}, 0x00711022, b"20240301134000", 2),
    ],
)
def test_a_makers_own_attributes_count(maker, tags, tag, text, suv, tmp_path):
    file = pydicom.dcmread(dicom(tmp_path / "a.dcm", STORED, **pet(Manufacturer=maker, **tags)))
    file.add_new(tag, "UN", text)
    file.save_as(tmp_path / "a.dcm")
    assert taken(tmp_path / "a.dcm").array[0, 0, 1] == pytest.approx(suv)


@pytest.mark.parametrize(
    ("tags", "unit", "cause"),
    [
        (pet(PatientWeight=0), "Bq/ml", "`PatientWeight`"),
        (pet({"RadionuclideTotalDose": None}), "Bq/ml", "`RadionuclideTotalDose`"),
        (pet({"RadiopharmaceuticalStartTime": None}), "Bq/ml", "time of the injection"),
        (pet(**LATER, SeriesDate=None), "Bq/ml", "time of the injection or of the scan"),
        (pet({"RadiopharmaceuticalStartTime": "140000"}), "Bq/ml", "do not fit"),
        (pet({"RadionuclideHalfLife": 259200}), "Bq/ml", "time of the injection"),
        (pet(CorrectedImage=["DECY", "NORM"]), "Bq/ml", "attenuation"),
        (pet(Units="PROPCNTS"), "PROPCNTS", "no activity"),
        (pet(Units="GML", SUVType="LBM", PatientSize=1.7), "SUVlbm", "another kind"),
    ],
)
def test_pet_that_cannot_be_converted_keeps_its_unit_and_says_why(tags, unit, cause, tmp_path):
    scan = taken(dicom(tmp_path / "a.dcm", STORED, **tags))
    assert np.array_equal(scan.array[0], STORED) and units_of(scan) == (unit,)
    assert cause in scan.notes[0]


def test_each_slice_of_a_series_has_its_own_decay(tmp_path):
    volume = np.full((4, 5, 3), 2500, np.uint16)
    series = scanned(tmp_path, volume, heights=[6, 3, 0], **pet(DecayCorrection="NONE"))
    for header, time in zip(series.headers, ("100000", "115000", "134000"), strict=True):
        header.AcquisitionTime = time
        header.save_as(header.filename)
    assert taken(tmp_path, 3).array[0, 0, 0] == pytest.approx([2, 1, 0.5])
    assert taken(tmp_path, 3, dicom_units="stored").array.max() == 2500


def test_pet_is_converted_beside_ct_in_the_studys_order(tmp_path):
    volume = 2500 * organs().astype(np.int16)
    paths = scanned(tmp_path / "a", volume, **pet()).folder, scanned(tmp_path / "b").folder
    plan = recipe(image_size=[16] * 3, channel_names=["CT", "PET"])
    scan = examined(read_channels(paths, 3, (), plan.channel_names), plan)
    assert units_of(scan) == ("HU", "SUV")
    assert scan.array.max(axis=(1, 2, 3)) == pytest.approx([200, 2])


def test_a_parametric_map_is_read_in_its_own_quantity(tmp_path):
    groups = {"SharedFunctionalGroupsSequence": mapping("um2/s", 0.5, -1), "RescaleSlope": 4}
    path = dicom(tmp_path / "a.dcm", STORED, SOPClassUID=uid.ParametricMapStorage, **groups)
    assert taken(path).array[0] == pytest.approx(STORED / 2 - 1)
    assert units_of(taken(path)) == ("um2/s",)


@pytest.mark.parametrize(
    ("air", "body", "lesion", "window", "warned"),
    [
        (5, 5000, 40000, [0, 15], True),
        (0.01, 1, 8, [0, 75000], True),
        (30, 1060, 1200, [-160, 240], True),
        (0.1, 0.5, 0.9, [-160, 240], True),
        (0.01, 1, 60, [0, 5], False),
        (-1000, 36, 1500, [32, 40], False),
        (-1000, 40, 900, [-1350, -400], False),
    ],
)
def test_a_window_for_other_units_is_noticed_without_a_header(
    air, body, lesion, window, warned, tmp_path
):
    volume = np.repeat([air, body, lesion], [12, 7, 1]) * np.ones((8, 8, 1))
    noisy = volume * np.random.default_rng(0).uniform(0.97, 1.03, volume.shape)
    scan = taken(save(tmp_path / "a.nii", noisy), 3, window=window)
    assert (OUTSIDE_WINDOW in scan.notes) == warned


def site(folder, headers, first=0):
    for number, tags in enumerate(headers, first):
        image, mask = scene(number)
        path = folder / f"images/c{number}.dcm"
        dicom(path, 100 * image.astype(np.uint16), PatientID=f"p{number}", **tags)
        save(folder / f"labels/c{number}.png", mask)
    return folder


WINDOW = {"channels": 1, "preprocessing": {"window": [0, 10]}}
UNWEIGHED = pet(PatientWeight=None)


def test_two_units_are_refused_under_a_window_and_named_without_one(tmp_path):
    site(tmp_path, [pet(), UNWEIGHED, pet(**BODY), pet()])
    (problem,) = concerns(tmp_path, **WINDOW).problems
    assert "c1.dcm: is in the unit Bq/ml, but" in problem and "in SUV" in problem
    for preprocessing in ({}, {"window": [0, 10], "dicom_units": "stored"}):
        found = concerns(tmp_path, channels=1, preprocessing=preprocessing)
        assert not found.problems and any("is in the unit" in text for text in found.warnings)


def test_check_compares_the_sites_units(tmp_path):
    sites = [
        {"name": "north", "data": str(site(tmp_path / "n", [pet()] * 3))},
        {"name": "south", "data": str(site(tmp_path / "s", [UNWEIGHED] * 3, 3))},
    ]
    settings = study(".", **WINDOW).model_dump(exclude_unset=True)
    config = StudyConfig.model_validate(settings | {"sites": sites, "allow_peer_visibility": True})
    (problem,) = secure_fl.check(config, data_only=True).problems
    assert problem.startswith("south: is in the unit Bq/ml, but north in SUV")


def test_a_conversion_does_not_change_the_hash_by_which_a_split_knows_an_image(tmp_path):
    site(tmp_path, [pet()] * 3)
    stored = load(tmp_path, preprocessing={"dicom_units": "stored"})
    assert load(tmp_path).contents == stored.contents


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pet")
    trained(study(site(folder / "data", [pet()] * 3), **WINDOW), folder, 0)
    return folder / "model"


def test_a_model_records_its_units_and_predict_and_evaluate_refuse_others(model, tmp_path):
    assert json.loads((model / "model.json").read_text())["units"] == ["SUV"]
    data = site(tmp_path / "data", [UNWEIGHED])
    refusal = r"c0\.dcm: is in the unit Bq/ml, but the model's images were in SUV"
    with pytest.raises(DataError, match=refusal):
        secure_fl.predict(model, data / "images", out=tmp_path / "out")
    with pytest.raises(DataError, match=refusal):
        secure_fl.evaluate(model, data, out=tmp_path / "out")


def test_check_predict_and_evaluate_give_the_same_warnings(model, tmp_path, caplog):
    data = site(tmp_path / "data", [pet(RescaleSlope=900, BurnedInAnnotation="YES")] * 3)

    def notes(texts):
        return [text.partition(") ")[2] for text in texts if text.startswith("3 of the images")]

    checked = notes(concerns(data, **WINDOW).warnings)
    assert "burnt-in" in checked[0] and checked[1:] == [OUTSIDE_WINDOW]
    secure_fl.predict(model, data / "images", out=tmp_path / "out", dicom="capture")
    secure_fl.evaluate(model, data, out=tmp_path / "out")
    assert notes(caplog.messages) == 2 * checked


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_earlier_releases_model_takes_pet_as_it_is_stored(model, release, tmp_path):
    as_format_1(old := shutil.copytree(model, tmp_path / "model"), release)
    path = dicom(tmp_path / "a.dcm", np.full((12, 16), 5, np.uint16), **pet())
    assert load_model(old).preprocess(path).max() == pytest.approx(0.5)
    assert load_model(model).preprocess(path).max() == pytest.approx(0.0002)


def test_ct_whose_air_is_one_value_has_not_lost_its_intercept(tmp_path):
    volume = np.repeat([-1000.0, 40, 100, 1200], 5) * np.ones((8, 8, 1))
    assert taken(save(tmp_path / "a.nii", volume), 3, window=[-160, 240]).notes == ()
