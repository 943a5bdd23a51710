import itertools
import struct
import zlib

import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import tifffile
from nibabel import orientations
from PIL import Image, ImageOps

from secure_fl.data.formats.files import (
    companions,
    grid_difference,
    read_scan,
    result_name,
    write_labels,
)
from secure_fl.data.formats.scan import Unusable
from tests.data.files import LPS, dicom, prepare_image, recipe, save, scene, series

VOLUME, VOLUME_MASK = scene(shape=(7, 9, 5))
PICTURE, MASK = scene()
NRRD_LPS = {
    "space": "left-posterior-superior",
    "space directions": np.diag([0.7, 0.9, 3.0]),
    "space origin": [-10, -20, -5],
}
ORIENTATIONS = [
    np.column_stack([order, signs])
    for order in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


def prepared(path, **settings):
    return prepare_image(read_scan(path, 2), recipe(**settings))[0]


def enhanced(path, volume):
    def group(**sequences):
        result = pydicom.Dataset()
        for name, tags in sequences.items():
            item = pydicom.Dataset()
            item.update(tags)
            setattr(result, name, [item])
        return result

    depths = range(volume.shape[2])[::-1]
    shared = group(
        PlaneOrientationSequence={"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]},
        PixelMeasuresSequence={"PixelSpacing": [0.9, 0.7]},
    )
    positions = ({"ImagePositionPatient": [-10, -20, -5 + 3 * depth]} for depth in depths)
    return dicom(
        path,
        volume.T[::-1],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[group(PlanePositionSequence=p) for p in positions],
    )


def as_nrrd(path, array, header=NRRD_LPS):
    nrrd.write(str(path), array, dict(header))
    return path


def as_tiff(path, array, **options):
    tifffile.imwrite(path, array, **options)
    return path


def as_stack(path, volume):
    measured = {"axes": "ZYX", "unit": "um", "spacing": 3000}
    return as_tiff(path, volume.T, imagej=True, resolution=(1 / 700, 1 / 900), metadata=measured)


VOLUMES = {
    "v.nii": save,
    "v.nii.gz": save,
    "v.nrrd": as_nrrd,
    "v.nhdr": as_nrrd,
    "series": series,
    "enhanced.dcm": enhanced,
    "v.tif": as_stack,
}
PICTURES = {
    "p.png": save,
    "p.BMP": save,
    "p.tif": as_tiff,
    "lzw.tif": lambda path, array: save(path, array, compression="tiff_lzw"),
    "p.dcm": dicom,
    "1.2.840.1": dicom,
    "itk.nii.gz": lambda path, array: save(path, array.T),
    "itk-slab.nii": lambda path, array: save(path, array.T[..., None]),
    "itk.nrrd": lambda path, array: as_nrrd(path, array.T, {}),
}


@pytest.mark.parametrize("name", VOLUMES)
def test_one_volume_reads_alike_in_every_format(tmp_path, name):
    scan = read_scan(VOLUMES[name](tmp_path / name, VOLUME), 3)
    assert np.array_equal(scan.array[0], VOLUME[::-1, ::-1])
    assert scan.spacing == pytest.approx((0.7, 0.9, 3.0))
    if name != "v.tif":  # which has no origin
        expected = nibabel.as_closest_canonical(nibabel.Nifti1Image(VOLUME, LPS)).affine
        assert np.allclose(scan.affine, expected[:3], atol=1e-4)


@pytest.mark.parametrize("name", PICTURES)
def test_one_picture_reads_alike_in_every_format(tmp_path, name):
    path = PICTURES[name](tmp_path / name, PICTURE)
    assert np.allclose(prepared(path), PICTURE / 255)


@pytest.mark.parametrize("name", [*VOLUMES, *PICTURES])
def test_written_labels_lie_on_their_image(tmp_path, name):
    dims, array = (3, VOLUME) if name in VOLUMES else (2, PICTURE)
    source = (VOLUMES | PICTURES)[name](tmp_path / name, array)
    image, target = read_scan(source, dims), tmp_path / "out" / result_name(source)
    target.parent.mkdir()
    write_labels(source, image.array[0] // 128, target)
    mask = read_scan(target, dims, mask=True)
    assert np.array_equal(mask.array, image.array // 128)
    assert grid_difference(image, mask) is None
    assert mask.spacing == pytest.approx(image.spacing)


@pytest.mark.parametrize("shape", [(7, 9, 5), (7, 9, 1)])
def test_every_orientation_reads_alike_and_is_written_back_as_it_was(tmp_path, shape):
    original, dims = nibabel.Nifti1Image(scene(shape=shape)[0], LPS), 3 - (1 in shape)
    nibabel.save(original, tmp_path / "in.nii")
    expected = read_scan(tmp_path / "in.nii", dims)
    for turn in ORIENTATIONS:
        turned = original.as_reoriented(turn)
        nibabel.save(turned, tmp_path / "in.nii")
        scan = read_scan(tmp_path / "in.nii", dims)
        assert np.array_equal(scan.array, expected.array)
        assert grid_difference(expected, scan) is None
        write_labels(tmp_path / "in.nii", scan.array[0], tmp_path / "out.nii")
        written = nibabel.load(tmp_path / "out.nii", mmap=False)
        assert np.array_equal(written.dataobj, turned.dataobj)
        assert np.allclose(written.affine, turned.affine, atol=1e-5)
        assert orientations.aff2axcodes(written.affine) == orientations.aff2axcodes(turned.affine)


@pytest.mark.filterwarnings("ignore:NvImgCodec")
@pytest.mark.parametrize("name", ["v.nii.gz", "v.nrrd", "series"])
def test_volumes_agree_with_monais_readers(tmp_path, name):
    import monai

    # MONAI stacks slices by their numbers, not by their positions.
    options = {"numbered": True} if name == "series" else {}
    path = VOLUMES[name](tmp_path / name, VOLUME, **options)
    image = monai.transforms.LoadImage(ensure_channel_first=True)(path)
    image = monai.transforms.Orientation("RAS", labels=None)(image)
    scan = read_scan(path, 3)
    assert np.array_equal(scan.array, image.numpy())
    assert np.allclose(scan.affine, image.affine[:3], atol=1e-4)


def test_a_dicom_slice_matches_the_nifti_mask_that_itk_would_write(tmp_path):
    folder = series(tmp_path / "s", PICTURE.T[..., None])
    image = read_scan(folder / "IM0", 2)
    mask = read_scan(save(tmp_path / "m.nii", MASK.T[..., None]), 2, mask=True)
    assert grid_difference(image, mask) is None
    assert np.array_equal(mask.array[0], MASK)
    assert image.spacing == (0.9, 0.7)


@pytest.mark.parametrize("name", ["p.jpg", "p.png", "p.tif", "lzw.tif"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_tagged_picture_is_read_upright_and_its_mask_stored_like_it(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"compression": "tiff_lzw"} if "lzw" in name else {}
    source = save(tmp_path / name, PICTURE, exif=exif, **options)
    scan = read_scan(source, 2)
    reference = save(tmp_path / "reference.png", PICTURE, exif=exif)
    shown = np.asarray(ImageOps.exif_transpose(Image.open(reference)))
    assert np.array_equal(scan.array[0] > 120, shown > 120)
    target = tmp_path / f"out-{result_name(source)}"
    write_labels(source, (scan.array[0] > 120).astype(np.uint8), target)
    stored = tifffile.imread(target) if "tif" in name else np.asarray(Image.open(target))
    assert np.array_equal(stored, MASK)
    assert np.array_equal(read_scan(target, 2, mask=True).array[0], shown > 120)


def test_grey_rgb_rgba_and_16_bit_follow_the_stated_rule(tmp_path):
    grey = Image.fromarray(PICTURE)
    for mode in ("L", "LA", "P", "RGB", "RGBA"):
        path = save(tmp_path / f"{mode}.png", grey.convert(mode))
        for channels in (1, 3):
            image = prepared(path, channels=channels)
            assert image.shape == (channels, 12, 16)
            assert np.allclose(image, PICTURE / 255, atol=1e-6)
    low, high = np.percentile(PICTURE, (0.5, 99.5))
    for factor in (16, 257):  # 12 bits in 16, and all 16
        path = save(tmp_path / "deep.png", PICTURE.astype(np.uint16) * factor)
        assert np.allclose(prepared(path), ((PICTURE - low) / (high - low)).clip(0, 1), atol=1e-5)


@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_colour_tiff_keeps_its_channels_and_all_16_bits(tmp_path, planar):
    colour = np.random.default_rng(0).integers(0, 4096, (3, 12, 16), np.uint16)
    stored = colour if planar == "separate" else np.moveaxis(colour, 0, -1)
    path = as_tiff(tmp_path / "c.tif", stored, photometric="rgb", planarconfig=planar)
    scan = read_scan(path, 2)
    assert scan.colour
    assert np.array_equal(scan.array, colour)


@pytest.mark.parametrize("bits", [8, 12])
def test_a_monochrome1_film_has_the_polarity_of_the_rest(tmp_path, bits):
    pixels = PICTURE if bits == 8 else PICTURE.astype(np.uint16) * 16
    usual = dicom(tmp_path / "a.dcm", pixels, bits=bits)
    film = dicom(tmp_path / "b.dcm", 2**bits - 1 - pixels, "MONOCHROME1", bits)
    assert np.array_equal(prepared(film), prepared(usual))


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_white_is_zero_tiff_has_the_polarity_of_the_rest(tmp_path, compression):
    path = save(tmp_path / "p.tif", PICTURE, tiffinfo={262: 0}, compression=compression)
    assert tifffile.TiffFile(path).pages.first.photometric == 0
    assert np.array_equal(read_scan(path, 2).array[0], PICTURE)


def test_a_ct_window_applies_to_hounsfield_units(tmp_path):
    stored = np.resize(np.array([0, 864, 1064, 1264, 3000], np.uint16), (12, 16))
    path = dicom(tmp_path / "ct.dcm", stored, RescaleSlope=1, RescaleIntercept=-1024)
    image = prepared(path, preprocessing={"window": [-160, 240]})
    assert image[0, 0, :5].tolist() == [0, 0, 0.5, 1, 1]


def test_nifti_scaling_and_units_are_applied(tmp_path):
    image = nibabel.Nifti1Image(VOLUME.astype(np.int16), np.diag([0.001, 0.002, 0.003, 1]))
    image.header.set_slope_inter(2, -10)
    image.header.set_xyzt_units("meter")
    nibabel.save(image, tmp_path / "v.nii")
    (tmp_path / "v.nii").rename(tmp_path / "V.NII")
    scan = read_scan(tmp_path / "V.NII", 3)
    assert np.array_equal(scan.array[0], 2.0 * VOLUME - 10)
    assert scan.spacing == pytest.approx((1, 2, 3))


def test_channels_are_found_wherever_the_format_keeps_them(tmp_path):
    both = np.stack([VOLUME, 255 - VOLUME])
    directions = np.vstack([[np.nan] * 3, NRRD_LPS["space directions"]])
    for path in (
        save(tmp_path / "v.nii", np.moveaxis(both, 0, -1)),
        as_nrrd(tmp_path / "v.nrrd", both, {**NRRD_LPS, "space directions": directions}),
    ):
        assert np.array_equal(read_scan(path, 3).array, both[:, ::-1, ::-1])
        write_labels(path, VOLUME_MASK, path.with_name("m" + path.name))
        assert np.array_equal(read_scan(path.with_name("m" + path.name), 3).array[0], VOLUME_MASK)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ImagePositionPatient": [-10, -20, 40]}, "Add the missing ones"),
        ({"ImagePositionPatient": [-10, -20, -5]}, "several slices at one position"),
        ({"ImagePositionPatient": [0, 0, 0], "PixelSpacing": [2, 2]}, "Remove localisers"),
        ({"SeriesInstanceUID": "1.2.4"}, "mixes 2 DICOM series"),
        ({}, "position in space"),
    ],
)
def test_a_series_that_is_not_one_even_stack_is_refused(tmp_path, change, message):
    tags = {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [0.9, 0.7]}
    dicom(series(tmp_path, VOLUME) / "extra.dcm", VOLUME[..., 0].T, **tags | change)
    with pytest.raises(Unusable, match=message):
        read_scan(tmp_path, 3)


@pytest.mark.parametrize("name", [n for n in (*VOLUMES, *PICTURES) if n != "v.nhdr"])
def test_a_file_cut_short_is_refused_or_still_read_exactly(tmp_path, name, capfd):
    dims, array = (3, VOLUME) if name in VOLUMES else (2, PICTURE)
    path = (VOLUMES | PICTURES)[name](tmp_path / name, array)
    whole, refused = read_scan(path, dims), 0
    file = min(path.iterdir()) if path.is_dir() else path
    content = file.read_bytes()
    for length in range(0, len(content), len(content) // 13):
        file.write_bytes(content[:length])
        try:
            assert np.array_equal(read_scan(path, dims).array, whole.array)
        except Unusable:
            refused += 1
    assert refused > 6
    assert str(tmp_path) not in "".join(capfd.readouterr())


def test_a_tiff_with_a_bad_offset_is_called_damaged_and_is_not_logged(tmp_path, caplog):
    path = tmp_path / "p.tif"
    path.write_bytes(b"II*\0\xff\xff\0\0" + bytes(20))
    assert companions(path) == []
    with pytest.raises(Unusable, match=r"damaged or cut short \(its header or structure is not"):
        read_scan(path, 2)
    assert not caplog.records


def test_an_nrrd_that_ends_inside_its_header_is_told_so(tmp_path):
    (tmp_path / "v.nrrd").write_text("NRRD0004\ntype: uint8\ndimen")
    with pytest.raises(Unusable, match="cut short in its header"):
        read_scan(tmp_path / "v.nrrd", 3)


def test_a_picture_in_another_format_than_its_name_says_is_told_so(tmp_path):
    with pytest.raises(Unusable, match="not PNG, JPEG or BMP despite its name"):
        read_scan(save(tmp_path / "p.png", PICTURE, format="GIF"), 2)


def test_a_slice_cut_short_at_the_end_of_a_series_is_not_dropped(tmp_path):
    files = sorted(series(tmp_path, VOLUME).iterdir())
    last = max(files, key=lambda file: pydicom.dcmread(file).ImagePositionPatient[2])
    for length in (400, 100, 0):
        last.write_bytes(last.read_bytes()[:length])
        with pytest.raises(Unusable):
            read_scan(tmp_path, 3)


def test_a_wrong_checksum_in_a_compressed_volume_is_noticed(tmp_path):
    path = save(tmp_path / "v.nii.gz", scene(shape=(30, 30, 30))[0])
    content = bytearray(path.read_bytes())
    content[-6] ^= 1
    path.write_bytes(content)
    with pytest.raises(Unusable, match="damaged"):
        read_scan(path, 3)


def test_a_header_past_the_limit_is_refused_without_reading_pixels(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (tmp_path / "v.nii").write_bytes(header.binaryblock + bytes(4))
    lines = ["NRRD0004", "type: uint8", "dimension: 3", "sizes: 9999 9999 999", "encoding: raw"]
    (tmp_path / "v.nrrd").write_text("\n".join(lines) + "\n\n")
    dicom(tmp_path / "v.dcm", PICTURE, Rows=60000, Columns=60000)
    for side in (12_000, 100_000):
        png = bytearray(save(tmp_path / f"{side}.png", PICTURE).read_bytes())
        png[16:24] = struct.pack(">II", side, side)
        png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
        (tmp_path / f"{side}.png").write_bytes(png)
    for path in tmp_path.iterdir():
        with pytest.raises(Unusable, match="past the limit"):
            read_scan(path, 2 if path.suffix == ".png" else 3)


def test_the_wrong_number_of_axes_names_the_setting(tmp_path):
    for formats, array, dims in ((VOLUMES, VOLUME, 2), (PICTURES, PICTURE, 3)):
        for name, write in formats.items():
            with pytest.raises(Unusable, match="`image_size`"):
                read_scan(write(tmp_path / name, array), dims)
