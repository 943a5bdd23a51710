"""DICOM SEG and RTSTRUCT in, and DICOM SEG out."""

import highdicom
import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Polygon
from pydicom import uid

from secure_fl.data.formats import align
from secure_fl.data.formats import dicom as reader
from secure_fl.data.formats.dicom_seg_writer import write_seg
from secure_fl.data.formats.files import read_scan
from secure_fl.data.formats.masks import read_mask
from secure_fl.data.formats.outlines import OTHER_SERIES
from secure_fl.data.formats.rtstruct import fill
from secure_fl.data.formats.scan import Unusable
from tests.data.files import dicom
from tests.data.files import series as bare_series
from tests.data.scanner import GRIDS, SHAPE, flattened, item, organs, scanned
from tests.data.test_formats import enhanced

LABELS = organs()
WRITERS = ("seg", "rtstruct")


def on(series, path):
    return read_mask(path, read_scan(series.folder, 3).geometry)


def truth(series):
    """The generated image shows its own labels."""
    return read_scan(series.folder, 3).array[0] // 100


@pytest.mark.parametrize("grid", GRIDS)
def test_seg_and_rtstruct_give_the_labels_of_the_nifti(tmp_path, grid):
    series = scanned(tmp_path / "ct", **GRIDS[grid])
    expected = on(series, series.nifti(tmp_path / "m.nii", LABELS)).array[0]
    assert np.array_equal(expected, truth(series))
    for writer in WRITERS:
        mask = on(series, getattr(series, writer)(tmp_path / writer, LABELS))
        assert [segment.name for segment in mask.segments] == ["liver", "tumour"]
        assert np.array_equal(flattened(mask), expected)
        assert not mask.notes


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "FRACTIONAL"},
        {"kind": "LABELMAP"},
        {"kind": "LABELMAP", "transfer_syntax_uid": uid.RLELossless},
        {"omit_empty_frames": False},
    ],
)
def test_every_kind_of_seg_reads_alike(tmp_path, options):
    series = scanned(tmp_path / "ct")
    mask = on(series, series.seg(tmp_path / "seg.dcm", LABELS, **options))
    assert [segment.name for segment in mask.segments] == ["liver", "tumour"]
    assert np.array_equal(flattened(mask), truth(series))


def test_overlapping_and_empty_segments_are_all_kept(tmp_path):
    series = scanned(tmp_path / "ct")
    stacked = np.stack([LABELS > 0, LABELS == 2, LABELS > 2], axis=-1)
    names = ("organ", "Läsion", "none")
    path = series.seg(tmp_path / "s.dcm", stacked, names, specific_character_set="ISO_IR 192")
    mask = on(series, path)
    counts = {s.name: (mask.array[s.layer] == s.value).sum() for s in mask.segments}
    assert counts == dict(zip(names, stacked.sum(axis=(0, 1, 2)), strict=True))
    assert len(mask.array) == 2


@pytest.mark.parametrize("writer", WRITERS)
def test_outlines_on_one_slice_or_every_other_stay_there(tmp_path, writer):
    for kept in ([3], [1, 3, 5, 7]):
        labels = LABELS * np.isin(range(9), kept)
        series = scanned(tmp_path / "ct", 100 * labels.astype(np.int16))
        mask = on(series, getattr(series, writer)(tmp_path / "m.dcm", labels))
        assert np.array_equal(flattened(mask), truth(series))


def test_a_folder_of_outlines_is_one_mask_and_one_beside_the_slices_is_no_slice(tmp_path):
    series = scanned(tmp_path / "ct")
    series.seg(tmp_path / "outlines/1.dcm", LABELS == 1, ["liver"])
    series.rtstruct(tmp_path / "outlines/2.dcm", LABELS == 2, ["tumour"])
    beside = series.seg(series.folder / "SEG", LABELS, kind="LABELMAP")
    assert np.array_equal(flattened(on(series, tmp_path / "outlines")), truth(series))
    assert np.array_equal(flattened(on(series, beside)), truth(series))
    assert reader.outlined_series(tmp_path / "outlines") == (reader.series_uid(series.folder),)
    assert not reader.is_outline(series.folder)
    with pytest.raises(Unusable, match="not an image"):
        read_scan(beside, 3)


@pytest.mark.parametrize("writer", WRITERS)
def test_one_slice_takes_its_own_part_of_the_series_outlines(tmp_path, writer):
    series = scanned(tmp_path / "ct", **GRIDS["oblique"])
    path = getattr(series, writer)(tmp_path / "m.dcm", LABELS)
    for depth in (0, 2, 6):
        mask = read_mask(path, read_scan(series.folder / f"IM{depth}", 2).geometry)
        assert np.array_equal(flattened(mask), LABELS[..., depth])


@pytest.mark.parametrize("writer", WRITERS)
def test_outlines_of_another_patient_series_or_place_are_refused(tmp_path, writer):
    series = scanned(tmp_path / "ct")
    path = getattr(series, writer)(tmp_path / "m.dcm", LABELS)
    same = {
        name: series.headers[0][name].value for name in ("FrameOfReferenceUID", "SeriesInstanceUID")
    }
    others = [
        ({**same, "PatientID": "p2"}, "another `PatientID`"),
        ({}, "another frame of reference"),
        ({**same, "heights": 3.0 * np.arange(9) + 1.5}, "between or beyond|but the image is"),
        ({**same, "heights": 3.0 * np.arange(9) + 15}, "between or beyond|outside the image"),
    ]
    for number, (change, message) in enumerate(others):
        with pytest.raises(Unusable, match=message):
            on(scanned(tmp_path / f"other{number}", **change), path)


def test_a_seg_whose_frames_make_no_stack_is_refused(tmp_path):
    series = scanned(tmp_path / "ct")
    file = pydicom.dcmread(path := series.seg(tmp_path / "seg.dcm", LABELS))
    file.PerFrameFunctionalGroupsSequence[1].PlanePositionSequence[0].ImagePositionPatient[0] += 2
    file.save_as(path)
    with pytest.raises(Unusable, match="shifted sideways"):
        on(series, path)


def test_a_seg_of_a_coarser_series_of_the_same_examination_is_resampled(tmp_path):
    pet = scanned(tmp_path / "pet", pixel=(3, 3), heights=9.0 * np.arange(9))
    fine = np.kron(100 * LABELS, np.ones((3, 3, 3), np.int16))[1:, 1:, 1:]
    space = pet.headers[0].FrameOfReferenceUID
    ct = scanned(tmp_path / "ct", fine, pixel=(1, 1), FrameOfReferenceUID=space)
    mask = on(ct, pet.seg(tmp_path / "seg.dcm", LABELS))
    assert np.array_equal(flattened(mask), truth(ct))
    assert mask.notes == (align.RESAMPLED, OTHER_SERIES)


@pytest.mark.parametrize("writer", WRITERS)
def test_outlines_cut_short_are_refused_or_still_read_exactly(tmp_path, writer):
    series = scanned(tmp_path / "ct")
    image = read_scan(series.folder, 3)
    path = getattr(series, writer)(tmp_path / "m.dcm", LABELS)
    content = path.read_bytes()
    for length in (*range(0, len(content), len(content) // 29), len(content) - 10):
        path.write_bytes(content[:length])
        try:
            mask = read_mask(path, image.geometry)
        except Unusable:
            continue
        assert np.array_equal(flattened(mask), image.array[0] // 100)


def test_contours_through_pixel_centres_keep_their_edge_and_points_mark_nothing(tmp_path):
    expected = np.zeros(SHAPE, np.int16)
    expected[2:9, 1:8, 4] = expected[12, 2:6, 4] = expected[14, 12, 4] = 100
    expected[4:6, 3:6, 4] = 0
    series = scanned(tmp_path / "ct", expected, **GRIDS["oblique"])
    shapes = [(2, 1), (2, 7), (8, 7), (8, 1)], [(3, 2), (6, 2), (6, 6), (3, 6)]
    contours = [series.contour(each, 4) for each in (*shapes, [(12, 2), (12, 5)], [(14, 12)])]
    marker = item(ContourGeometricType="POINT", ContourData=[0, 0, 0.4])
    path = series.rtstruct(tmp_path / "rs.dcm", None, ("ring", "isocentre"), [contours, [marker]])
    assert np.array_equal(flattened(on(series, path)), truth(series))


def test_filling_agrees_with_matplotlib_also_past_the_images_edge():
    rng, centres = np.random.default_rng(0), np.indices((20, 30)).reshape(2, -1).T
    for _ in range(30):
        points = rng.uniform(-8, 36, (7, 2))
        expected = Polygon(points).contains_points(centres).reshape(20, 30)
        filled = fill([points], (20, 30))
        assert filled[expected].all()
        assert (filled & ~expected).sum() <= 12  # Centres that lie on an edge.


def frames_by_source(path):
    """Read a SEG as a viewer does: each frame is shown on the image that it refers to."""
    seg, shown = pydicom.dcmread(path), {}
    frames = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
    for frame, groups in zip(frames, seg.PerFrameFunctionalGroupsSequence, strict=True):
        source = groups.DerivationImageSequence[0].SourceImageSequence[0]
        key = source.get("ReferencedFrameNumber") or source.ReferencedSOPInstanceUID
        number = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        shown[key] = shown.get(key, 0) + number * frame
    return shown


@pytest.mark.parametrize("grid", GRIDS)
def test_a_written_seg_lies_on_its_source_series(tmp_path, grid):
    series, path = scanned(tmp_path / "ct", **GRIDS[grid]), tmp_path / "seg.dcm"
    write_seg(series.folder, truth(series).astype(np.uint8), ["liver", "Läsion", "none"], path)
    shown = frames_by_source(path)
    for depth, header in enumerate(series.headers):
        assert (shown.get(header.SOPInstanceUID, 0) == LABELS[..., depth]).all()
    seg = highdicom.seg.segread(path)
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == ["liver", "Läsion", "none"]
    for name in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert seg[name].value == series.headers[0][name].value
    assert np.array_equal(flattened(on(series, path)), truth(series))


def test_a_seg_is_written_when_nothing_was_found_and_for_a_bare_export(tmp_path):
    folder, path = bare_series(tmp_path / "mr", LABELS), tmp_path / "seg.dcm"
    image = read_scan(folder, 3)
    for labels in (image.array[0], 0 * image.array[0]):
        write_seg(folder, labels, ["liver", "tumour"], path)
        assert np.array_equal(flattened(read_mask(path, image.geometry)), labels)
    bare_series(folder, LABELS, SeriesInstanceUID="")
    with pytest.raises(Unusable, match=r"lacks `SeriesInstanceUID`.*--dicom capture"):
        write_seg(folder, labels, ["liver", "tumour"], path)


def test_a_seg_is_written_for_a_radiograph_and_read_only_onto_it(tmp_path):
    tags = {"SOPClassUID": uid.ComputedRadiographyImageStorage, "StudyInstanceUID": "1.2"}
    film, other = (dicom(tmp_path / name, LABELS[..., 3], **tags) for name in ("a.dcm", "b.dcm"))
    write_seg(film, LABELS[..., 3], ["liver", "tumour"], tmp_path / "seg.dcm")
    mask = read_mask(tmp_path / "seg.dcm", read_scan(film, 2).geometry)
    assert np.array_equal(flattened(mask), LABELS[..., 3])
    with pytest.raises(Unusable, match="another image"):
        read_mask(tmp_path / "seg.dcm", read_scan(other, 2).geometry)


def test_a_seg_is_written_for_an_enhanced_file_in_its_order_of_frames(tmp_path):
    source = enhanced(tmp_path / "mr.dcm", LABELS)
    file = pydicom.dcmread(source)
    file.update({"SOPClassUID": uid.EnhancedMRImageStorage, "StudyInstanceUID": "1.2"})
    file.save_as(source)
    image, names = read_scan(source, 3), ["liver", "tumour"]
    write_seg(source, image.array[0], names, tmp_path / "seg.dcm")
    shown = frames_by_source(tmp_path / "seg.dcm")
    assert all((shown.get(n, 0) == frame).all() for n, frame in enumerate(file.pixel_array, 1))
    assert np.array_equal(
        flattened(read_mask(tmp_path / "seg.dcm", image.geometry)), image.array[0]
    )
