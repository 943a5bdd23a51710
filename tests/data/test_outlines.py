"""DICOM SEG and RTSTRUCT in, and DICOM SEG out."""

from contextlib import contextmanager

import highdicom
import numpy as np
import pydicom
import pytest
from matplotlib.path import Path as Polygon
from pydicom import uid
from scipy import ndimage
from scipy.spatial.transform import Rotation

from secure_fl.data.formats import align, dicom_seg, layers, outlines, rtstruct, seg_pixels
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


def test_frames_far_apart_are_thick_only_if_they_stand_for_several_slices(tmp_path):
    labels = LABELS * np.isin(range(9), [3, 6])
    series = scanned(tmp_path / "ct", 100 * labels.astype(np.int16), SliceThickness=9)
    with editing(path := series.seg(tmp_path / "m.dcm", labels)) as file:
        file.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = 9
    assert np.array_equal(flattened(on(series, path)), truth(series))
    with editing(path) as file:
        for groups in file.PerFrameFunctionalGroupsSequence:
            del groups.DerivationImageSequence
    assert np.array_equal(
        flattened(on(series, path)), truth(series)[..., [0, 0, 3, 3, 3, 6, 6, 6, 8]]
    )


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
        ({**same, "heights": 3.0 * np.arange(9) + 1.5}, "between or beyond|shifted by 0.5"),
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
        filled, _ = fill([points], (20, 30))
        assert filled[expected].all()
        assert (filled & ~expected).sum() <= 12  # Centres that lie on an edge.


KINDS = ("BINARY", "FRACTIONAL", "LABELMAP", "contours")


@pytest.mark.parametrize("seed", range(10))
def test_random_masks_on_random_grids_come_back_from_every_kind_of_outline(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape, names = (*rng.integers(5, 20, 2), rng.integers(2, 6)), ("a", "b", "c")
    fields = ndimage.gaussian_filter(rng.normal(size=(4, *shape)), (0, *[rng.uniform(0, 1.5)] * 3))
    labels = (fields.argmax(axis=0) * (rng.random(shape[2]) < 0.8)).astype(np.uint8)
    labels[0, 0, 0] = 1
    turn = Rotation.random(random_state=seed).as_matrix()
    gaps = rng.uniform(0.5, 5) * rng.choice([-1, 1]) * rng.uniform(1, 1 + seed % 2 * 0.4, shape[2])
    tilted = turn[:, 2] + (seed % 3 == 0) * rng.uniform(-0.4, 0.4) * turn[:, 1]
    pixel = rng.uniform(0.3, 3, 2).round(4).tolist()
    series = scanned(tmp_path / "ct", 100 * labels.astype("i2"), turn, gaps.cumsum(), tilted, pixel)
    image = read_scan(series.folder, 3)
    # Any share above half is inside, and any below is outside.
    shares = (labels[..., None] == [1, 2, 3]) * 0.55 + rng.uniform(0, 0.45, (*shape, 3))
    for kind in KINDS:
        path, options = tmp_path / kind, {"omit_empty_frames": bool(rng.integers(2))}
        if kind == "contours":
            series.rtstruct(path, labels, names)
        elif kind == "FRACTIONAL":
            series.seg(
                path, shares, names, kind, max_fractional_value=rng.choice([100, 255]).item()
            )
        else:
            series.seg(path, labels, names, kind, **options)
        assert np.array_equal(flattened(read_mask(path, image.geometry)), image.array[0] // 100), (
            kind
        )


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    return scanned(tmp_path_factory.mktemp("outlined") / "ct")


@contextmanager
def editing(path):
    yield (file := pydicom.dcmread(path))
    file.save_as(path)


def notes(mask):
    return [segment.notes for segment in mask.segments]


@pytest.mark.parametrize(
    ("inside", "stated", "note"),
    [
        (1, 255, seg_pixels.OWN_SCALE),
        (255, 1, seg_pixels.OWN_SCALE),
        (200, None, seg_pixels.OWN_SCALE),
        (100, 255, seg_pixels.FAINT),
    ],
)
def test_fractions_that_do_not_fit_their_maximum_are_named(ct, tmp_path, inside, stated, note):
    with editing(path := ct.seg(tmp_path / "s.dcm", LABELS, kind="FRACTIONAL")) as file:
        file.PixelData = ((file.pixel_array > 0) * np.uint8(inside)).tobytes()
        file.MaximumFractionalValue = stated
    mask = on(ct, path)
    assert np.array_equal(flattened(mask), truth(ct) * (note != seg_pixels.FAINT))
    assert notes(mask) == [(note,)] * 2


def padded(path, bits):
    with editing(path) as file:
        size, count = file.Rows * file.Columns, file.NumberOfFrames
        frames = pydicom.pixels.unpack_bits(file.PixelData)[: size * count].reshape(count, size)
        file.PixelData = pydicom.pixels.pack_bits(np.pad(frames, [(0, 0), (0, -size % bits)]))
    return path


def test_padded_frames_do_not_drift_unnoticed(ct, tmp_path):
    for bits in (8, 16):
        mask = on(ct, padded(ct.seg(tmp_path / "s.dcm", LABELS), bits))
        assert np.array_equal(flattened(mask), truth(ct))
    with pytest.raises(Unusable, match="length does not fit"):
        on(ct, padded(ct.seg(tmp_path / "s.dcm", LABELS), 64))
    two_frames = ct.seg(tmp_path / "s.dcm", (LABELS == 1) & np.isin(range(9), [1, 2]), ["liver"])
    assert notes(on(ct, two_frames)) == [()]
    assert notes(on(ct, padded(two_frames, 8))) == [(seg_pixels.DRIFT,)]


@pytest.mark.parametrize("numbers", [(0, 7, 200), (255, 0, 1), (3, 2, 1)])
@pytest.mark.parametrize("stated", [True, False])
def test_a_label_maps_background_may_have_any_number(ct, tmp_path, numbers, stated):
    with editing(path := ct.seg(tmp_path / "s.dcm", LABELS, kind="LABELMAP")) as file:
        file.PixelData = np.array(numbers, np.uint8)[file.pixel_array].tobytes()
        for segment in file.SegmentSequence:
            segment.SegmentNumber = numbers[segment.SegmentNumber]
        file.PixelPaddingValue = numbers[0] if stated else None
        file.SegmentSequence[0].SegmentLabel = "Air" if stated else "Background"
    mask = on(ct, path)
    assert [(s.name, s.number) for s in mask.segments] == [
        *zip(("liver", "tumour"), numbers[1:], strict=True)
    ]
    assert np.array_equal(flattened(mask), truth(ct))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("LABELMAP", lambda f: f.SegmentSequence.pop(), "does not describe"),
        ("BINARY", lambda f: f.SegmentSequence.pop(), "does not describe"),
        ("BINARY", lambda f: f.SegmentSequence[1].update({"SegmentNumber": 1}), "same number"),
        ("FRACTIONAL", lambda f: f.update({"NumberOfFrames": 3}), "more frames than it holds"),
        ("BINARY", lambda f: f.update({"SegmentationType": "HEIGHTMAP"}), "holds no mask"),
        (None, lambda f: f.StructureSetROISequence[1].update({"ROINumber": 10}), "the number 10"),
    ],
)
def test_outlines_that_contradict_themselves_are_refused(ct, tmp_path, kind, change, message):
    path = tmp_path / "s.dcm"
    with editing(ct.seg(path, LABELS, kind=kind) if kind else ct.rtstruct(path, LABELS)) as file:
        change(file)
    with pytest.raises(Unusable, match=message):
        on(ct, path)


def test_two_frames_of_a_segment_at_one_place_are_named(ct, tmp_path):
    with editing(path := ct.seg(tmp_path / "s.dcm", LABELS)) as file:
        for groups in file.PerFrameFunctionalGroupsSequence:
            groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber = 1
    assert notes(on(ct, path)) == [(seg_pixels.REPEATED,), ()]


@pytest.mark.parametrize("grid", ["axial", "sagittal", "oblique and reversed", "tilted and uneven"])
def test_a_seg_that_gives_a_pixels_corner_for_its_centre_is_read_pixel_for_pixel(tmp_path, grid):
    series = scanned(tmp_path / "ct", **GRIDS[grid])

    def shifted(pixels):
        with editing(path := series.seg(tmp_path / "s.dcm", LABELS)) as file:
            for groups in file.PerFrameFunctionalGroupsSequence:
                place = groups.PlanePositionSequence[0]
                moved = place.ImagePositionPatient + series.in_plane @ pixels
                place.ImagePositionPatient = moved.round(4).tolist()
        return on(series, path)

    for pixels in ((0.5, 0.5), (-0.5, -0.5), (0, -0.5)):
        assert np.array_equal(flattened(mask := shifted(pixels)), truth(series))
        assert mask.notes == (dicom_seg.HALF_A_PIXEL,)
    if grid == "axial":
        with pytest.raises(Unusable, match=r"shifted by 0\.4 pixels"):
            shifted((2.4, 0))


def square(top, left, bottom, right):
    """A contour around the pixels in two half-open ranges."""
    return np.array([(top, left), (top, right), (bottom, right), (bottom, left)]) - 0.5


@pytest.mark.parametrize(
    ("squares", "signs", "overlap"),
    [
        ([(1, 1, 6, 6), (3, 3, 9, 9)], (1, 1), True),
        ([(1, 1, 6, 6), (1, 1, 6, 6)], (1, 1), True),
        ([(1, 1, 6, 7), (1, 4, 6, 10), (1, 3, 6, 8)], (1, 1, 1), True),
        ([(0, 0, 8, 8), (2, 2, 10, 11), (4, 4, 6, 6)], (1, 1, 0), True),
        ([(0, 0, 9, 9), (2, 2, 7, 7), (4, 4, 5, 5)], (1, 0, 1), False),
        ([(1, 1, 4, 6), (4, 1, 9, 6)], (1, 1), False),
    ],
)
def test_only_a_contour_inside_another_is_a_hole_unless_xor_is_asked(squares, signs, overlap):
    expected, odd = np.zeros((2, 12, 12), bool)
    for (top, left, bottom, right), sign in zip(squares, signs, strict=True):
        expected[top:bottom, left:right] = sign
        odd[top:bottom, left:right] ^= True
    for order in (1, -1):
        contours = [square(*each) for each in squares[::order]]
        np.testing.assert_equal(fill(contours, (12, 12)), (expected, overlap))
        np.testing.assert_equal(fill(contours, (12, 12), xor=True), (odd, False))


def test_a_wall_thinner_than_a_pixel_is_not_filled():
    outer = square(2, 2, 8, 8)
    assert not fill([outer, 4.5 + 0.95 * (outer - 4.5)], (12, 12))[0].any()


@pytest.mark.filterwarnings("ignore:The value length")
@pytest.mark.parametrize(
    ("tags", "pixels", "note"),
    [
        ({}, 34, rtstruct.OVERLAP),
        ({"ContourGeometricType": "INTERPOLATED_PLANAR"}, 34, rtstruct.OVERLAP),
        ({"ContourGeometricType": ""}, 34, rtstruct.OVERLAP),
        ({"ContourGeometricType": "CLOSEDPLANAR_XOR"}, 18, None),
        ({"ContourGeometricType": "OPEN_PLANAR"}, 0, rtstruct.OPEN),
        ({"NumberOfContourPoints": 9}, 34, rtstruct.POINTS_LOST),
        ({"ContourSlabThickness": 9}, 34, rtstruct.SLABS),
        ({"ContourSlabThickness": 3, "ContourOffsetVector": [0, 0, 3]}, 34, rtstruct.SLABS),
    ],
)
def test_a_contours_attributes_are_followed_or_named(ct, tmp_path, tags, pixels, note):
    contours = [ct.contour(square(n, n, n + 5, n + 5), 4) for n in (1, 2)]
    for contour in contours:
        contour.update(tags)
    mask = on(ct, ct.rtstruct(tmp_path / "rs.dcm", None, ["liver"], [contours]))
    assert np.count_nonzero(mask.array) == pixels
    assert note in notes(mask)[0] if note else not notes(mask)[0]


def test_an_open_contour_that_ends_where_it_began_is_filled(ct, tmp_path):
    contour = ct.contour(square(1, 1, 6, 6)[[0, 1, 2, 3, 0]], 4)
    contour.ContourGeometricType = "OPEN_PLANAR"
    mask = on(ct, ct.rtstruct(tmp_path / "rs.dcm", None, ["liver"], [[contour]]))
    assert (np.count_nonzero(mask.array), notes(mask)) == (25, [()])


@pytest.mark.filterwarnings("ignore:The value for the data element")
def test_a_contour_too_long_for_explicit_vr_is_read(ct, tmp_path):
    angles = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
    circle = ct.contour(np.transpose([7 + 4.5 * np.cos(angles), 6 + 4.5 * np.sin(angles)]), 4)
    with editing(path := ct.rtstruct(tmp_path / "rs.dcm", None, ["liver"], [[circle]])) as file:
        file.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    assert pydicom.dcmread(path).ROIContourSequence[0].ContourSequence[0]["ContourData"].VR == "UN"
    disc = np.hypot(*np.ogrid[-7:8, -6:7]) < 4.5
    assert np.array_equal(
        flattened(read_mask(path, read_scan(ct.folder / "IM4", 2).geometry)), disc
    )


def test_each_structure_of_a_set_is_named_and_placed_by_its_own_attributes(ct, tmp_path):
    with editing(path := ct.rtstruct(tmp_path / "rs.dcm", LABELS, ("", "on MR", "gone"))) as file:
        own, other, _ = file.StructureSetROISequence
        own.ReferencedFrameOfReferenceUID = ct.headers[0].FrameOfReferenceUID
        other.ReferencedFrameOfReferenceUID = "1.2.3"
        file.StructureSetROISequence.pop()
        file.RTROIObservationsSequence = [item(ReferencedROINumber=10, ROIObservationLabel="liver")]
        file.ApprovalStatus = "REJECTED"
    mask = on(ct, path)
    assert [segment.name for segment in mask.segments] == ["liver", "unlisted ROI 30"]
    assert np.array_equal(flattened(mask), truth(ct) == 1)
    assert mask.notes == (outlines.REJECTED,)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("grid", ["axial", "sagittal"])
def test_a_structure_that_skips_slices_is_named_and_one_in_two_parts_is_not(tmp_path, writer, grid):
    series = scanned(tmp_path / "ct", **GRIDS[grid])
    path = getattr(series, writer)(tmp_path / "m.dcm", LABELS * ~np.isin(range(9), [5, 6]))
    assert notes(on(series, path)) == [(), (layers.SKIPS,)]
    assert notes(on(series, getattr(series, writer)(path, LABELS))) == [(), ()]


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
    with editing(tmp_path / "seg.dcm") as file:
        derived = file.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0]
        derived.SourceImageSequence[0].SpatialLocationsPreserved = "REORIENTED_ONLY"
    with pytest.raises(Unusable, match="do not match its image's"):
        read_mask(tmp_path / "seg.dcm", read_scan(film, 2).geometry)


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
