"""Headers that change what stored values mean, and formats and compressions of every kind."""

import subprocess
import sys
from pathlib import Path

import imagecodecs
import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from secure_fl.data.formats import dicom as reader
from secure_fl.data.formats.files import is_sidecar, read_scan, result_name, write_labels
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.prepare.pipeline import prepare_mask, restore
from tests.data.files import dicom, prepare_image, recipe, save, series
from tests.data.scanner import OBLIQUE, TWO_THICKNESSES, item, scanned
from tests.data.test_formats import NRRD_LPS, PICTURE, VOLUME, prepared

FILM = PICTURE.astype(np.uint16) * 16


@pytest.mark.parametrize(
    ("dtype", "written", "tags"),
    [
        (np.uint16, 65535, {"PixelPaddingValue": 65535}),
        (np.uint16, 60001, {"PixelPaddingValue": 65535, "PixelPaddingRangeLimit": 60000}),
        (np.int16, -30000, {"PixelPaddingValue": -30000, "RescaleIntercept": -1024}),
        (np.uint16, 65535, {"PixelPaddingValue": 65535, "PresentationLUTShape": "INVERSE"}),
    ],
)
def test_padding_is_black_and_left_out_of_the_scale(tmp_path, dtype, written, tags):
    padded = FILM.astype(dtype)
    padded[:, -2:] = written
    image = prepared(dicom(tmp_path / "a.dcm", padded, **tags))
    anatomy = dicom(tmp_path / "b.dcm", FILM[:, :-2].astype(dtype), **tags)
    assert np.array_equal(image[..., :-2], prepared(anatomy, image_size=[12, 14]))
    assert not image[..., -2:].any()


def test_padding_follows_a_series_into_its_orientation(tmp_path):
    volume = VOLUME.astype(np.uint16)
    volume[0, :3] = 65535
    scan = read_scan(series(tmp_path, volume, PixelPaddingValue=65535), 3)
    assert np.array_equal(scan.padding, scan.array == 65535)


def test_a_modality_table_comes_before_the_inversion(tmp_path):
    table = (np.arange(256) ** 2).astype(np.uint16)
    lookup = item()
    lookup.add_new("LUTDescriptor", "US", [256, 0, 16])
    lookup.add_new("LUTData", "OW", table.tobytes())
    path = dicom(tmp_path / "a.dcm", PICTURE, "MONOCHROME1", ModalityLUTSequence=[lookup])
    assert np.array_equal(read_scan(path, 2).array[0], 65535 - table[PICTURE])


@pytest.mark.parametrize("shades", ["MONOCHROME1", "MONOCHROME2"])
def test_an_inverse_presentation_inverts_once_and_never_a_mask(tmp_path, shades):
    path = dicom(tmp_path / "a.dcm", 255 - PICTURE, shades, PresentationLUTShape="INVERSE")
    assert np.array_equal(read_scan(path, 2).array[0], PICTURE)
    assert np.array_equal(read_scan(path, 2, mask=True).array[0], 255 - PICTURE)


def test_a_viewers_window_is_not_applied(tmp_path):
    path = dicom(tmp_path / "a.dcm", FILM, WindowCenter=100, WindowWidth=50)
    assert np.array_equal(read_scan(path, 2).array[0], FILM)


COLOUR = np.stack([PICTURE, 255 - PICTURE, PICTURE // 2], axis=-1)
SIGNED = FILM.astype(np.int16) - 2000


def lossless(array):
    stored = array.view(f"u{array.itemsize}")
    space = {"colorspace": "RGB", "outcolorspace": "RGB"} if array.ndim == 3 else {}
    return imagecodecs.jpeg8_encode(
        stored, lossless=True, bitspersample=8 * array.itemsize, **space
    )


def j2k(array):
    return imagecodecs.jpeg2k_encode(array, codecformat="J2K", reversible=True, mct=False)


@pytest.mark.parametrize(
    ("syntax", "array", "encode", "error"),
    [
        (uid.JPEGLosslessSV1, FILM, lossless, 0),
        (uid.JPEGLosslessSV1, SIGNED, lossless, 0),
        (uid.JPEGLossless, COLOUR, lossless, 0),
        (uid.JPEGExtended12Bit, FILM, lambda a: imagecodecs.jpeg8_encode(a, 100), 4),
        (uid.JPEGLSLossless, FILM, imagecodecs.jpegls_encode, 0),
        (uid.JPEG2000Lossless, SIGNED, j2k, 0),
        (uid.JPEG2000Lossless, COLOUR * np.uint16(200), j2k, 0),
        (uid.HTJ2KLossless, FILM, lambda a: imagecodecs.htj2k_encode(a, reversible=True), 0),
    ],
    ids=lambda value: getattr(value, "keyword", ""),
)
def test_compressed_dicom_reads_as_the_plain_file_unless_cut(
    tmp_path, syntax, array, encode, error
):
    shades, bits = "RGB" if array.ndim == 3 else "MONOCHROME2", 12 if error else None
    path = dicom(tmp_path / "a.dcm", array, shades, bits)
    expected, file, stream = read_scan(path, 2).array, pydicom.dcmread(path), bytes(encode(array))
    file.file_meta.TransferSyntaxUID = syntax
    file.PixelData = encapsulate([stream])
    file.save_as(path)
    assert np.abs(read_scan(path, 2).array.astype(int) - expected).max() <= error
    file.PixelData = encapsulate([stream[:-40]])
    file.save_as(path)
    with pytest.raises(Unusable, match="damaged"):
        read_scan(path, 2)


@pytest.mark.parametrize("index", ["DIRFILE", "A0"])
def test_an_index_or_a_report_beside_the_slices_does_not_hide_the_patient(tmp_path, index):
    folder = series(tmp_path, VOLUME, PatientID="p7")
    kind = uid.MediaStorageDirectoryStorage if index == "DIRFILE" else uid.BasicTextSRStorage
    other = item(SOPClassUID=kind, SOPInstanceUID="1.2")
    other.save_as(folder / index, implicit_vr=True, enforce_file_format=True)
    assert reader.patient_id(folder) == "p7"
    assert read_scan(folder, 3).shape == VOLUME.shape


@pytest.mark.parametrize(
    "heights", [TWO_THICKNESSES, -TWO_THICKNESSES, [0, 2, 4.5, 6, 9, 11, 14.5]]
)
def test_uneven_slices_are_resampled_by_their_positions(tmp_path, heights):
    heights = np.array(heights)
    ramp = np.broadcast_to(20 * (heights - heights.min()), (4, 4, len(heights))).astype(np.int16)
    scan = read_scan(scanned(tmp_path, ramp, heights=heights).folder, 3)
    top, count = int(ramp.max()), 6 * len(heights)
    plan = recipe(image_size=[4, 4, count], preprocessing={"window": [0, top]})
    image, grid = prepare_image(scan, plan)
    places = ((np.arange(count) + 0.5) / 6 - 0.5) / (len(heights) - 1)
    assert np.allclose(image[0, 0, 0], places.clip(0, 1), atol=1e-4)
    assert scan.notes == (reader.UNEVEN,)
    for slices in ([1], [2, 3], [5]):
        mask = np.broadcast_to(np.isin(range(len(heights)), slices), scan.shape).astype(np.uint8)
        label = prepare_mask(mask, grid, plan)
        assert np.array_equal(restore(np.stack([1 - label, label]).astype(np.float32), grid), mask)


@pytest.mark.parametrize(
    "heights",
    [
        [0, 2, 4, 8, 10, 12],
        [0, 4, 6, 8, 10],
        [0, 2, 4, 8, 12, 14, 16],
        [0, 2, 4, 10, 16, 28, 34, 40],
        [0, 2, 4, 17, 19, 21],
    ],
)
def test_a_missing_slice_is_not_taken_for_uneven_ones(tmp_path, heights):
    volume = np.zeros((4, 4, len(heights)), np.int16)
    for depth, height in enumerate(heights):
        tags = {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [1, 1]}
        tags["SliceThickness"] = 6 if len(heights) == 8 and height > 4 else 2
        dicom(
            tmp_path / f"I{depth}", volume[..., depth], ImagePositionPatient=[0, 0, height], **tags
        )
    with pytest.raises(Unusable, match="missing"):
        read_scan(tmp_path, 3)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", ["v.mha", "v.mhd"])
@pytest.mark.parametrize("kind", ["volume", "vectors", "picture", "colour"])
def test_metaimage_reads_as_the_nifti_that_itk_writes(tmp_path, name, kind, compress):
    array = {"vectors": np.stack([VOLUME, ~VOLUME], -1), "picture": PICTURE, "colour": COLOUR}
    image = SimpleITK.GetImageFromArray(array.get(kind, VOLUME), kind in ("vectors", "colour"))
    dims, source = image.GetDimension(), tmp_path / name
    image.SetSpacing((0.7, 0.9, 3.0)[:dims])
    image.SetOrigin((4, -5, 6)[:dims])
    if dims == 3:
        image.SetDirection(OBLIQUE.ravel())
    SimpleITK.WriteImage(image, source, compress)
    SimpleITK.WriteImage(image, tmp_path / "v.nii")
    scan, expected = read_scan(source, dims), read_scan(tmp_path / "v.nii", dims)
    assert np.array_equal(scan.array, expected.array)
    assert np.allclose(scan.affine, expected.affine, atol=1e-4)
    assert scan.colour == (kind == "colour")
    assert all(is_sidecar(path) for path in tmp_path.glob("*raw"))
    write_labels(source, scan.array[0], target := tmp_path / f"out-{result_name(source)}")
    written = read_scan(target, dims, mask=True)
    assert np.array_equal(written.array[0], scan.array[0])
    assert np.allclose(written.affine, scan.affine)


@pytest.mark.parametrize("name", ["v.mha", "v.mhd"])
def test_a_damaged_metaimage_is_refused(tmp_path, name):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VOLUME), tmp_path / name, True)
    data = tmp_path / name.replace("mhd", "zraw")
    content = data.read_bytes()
    for damaged in (content[:-30], content[:-60] + bytes(20) + content[-40:], b""):
        data.write_bytes(damaged)
        with pytest.raises(Unusable, match="damaged"):
            read_scan(tmp_path / name, 3)


@pytest.mark.parametrize(
    ("unit", "size"),
    [("\u00b5m", 1e-3), ("\u03bcm", 1e-3), ("microns", 1e-3), ("Millimeters", 1), ("furlong", 0)],
)
def test_nrrd_units_are_right_or_refused(tmp_path, unit, size):
    path = tmp_path / "v.nrrd"
    nrrd.write(str(path), VOLUME, {**NRRD_LPS, "space units": ["UNIT"] * 3})
    path.write_bytes(path.read_bytes().replace(b"UNIT", unit.encode()))
    if not size:
        with pytest.raises(Unusable, match="unknown unit"):
            read_scan(path, 3)
        return
    write_labels(path, read_scan(path, 3).array[0], tmp_path / "out.nrrd")
    for each in (path, tmp_path / "out.nrrd"):
        assert read_scan(each, 3).spacing == pytest.approx(np.array([0.7, 0.9, 3]) * size)


@pytest.mark.parametrize(("zunit", "spacing"), [("mm", (1e-3, 2e-3, 3)), ("furlong", None)])
def test_imagejs_own_unit_for_slices_counts(tmp_path, zunit, spacing):
    measured = {"axes": "ZYX", "unit": "\\u00B5m", "zunit": zunit, "spacing": 3}
    path = tmp_path / "v.tif"
    tifffile.imwrite(path, VOLUME.T, imagej=True, resolution=(1, 0.5), metadata=measured)
    assert read_scan(path, 3).spacing == (spacing and pytest.approx(spacing))


@pytest.mark.parametrize("compression", [None, "tiff_lzw", "tiff_adobe_deflate"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_a_ycbcr_tiff_gives_its_rgb(tmp_path, compression, orientation):
    options = {"compression": compression, "tiffinfo": {274: orientation}}
    path = save(tmp_path / "y.tif", Image.fromarray(COLOUR).convert("YCbCr"), **options)
    expected = read_scan(save(tmp_path / "rgb.tif", COLOUR, **options), 2).array
    assert np.abs(read_scan(path, 2).array.astype(int) - expected).max() <= 3


STARVED = """
import resource, sys
from pathlib import Path
import numpy, psutil
from secure_fl.data.formats import dicom
from secure_fl.data.formats import metaimage
from secure_fl.data.formats import nifti
from secure_fl.data.formats import nrrd
from secure_fl.data.formats import tiff
from secure_fl.data.formats.files import read_scan
from secure_fl.data.formats.scan import Unusable
numpy.ones((300, 300)) @ numpy.ones((300, 300))  # OpenBLAS takes its buffers on first use.
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**25,) * 2)
for path in sorted(Path(sys.argv[1]).iterdir()):
    try:
        read_scan(path, 3)
    except Unusable as error:
        print(path.name, error, flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
def test_a_sound_volume_that_does_not_fit_in_memory_is_not_called_damaged(tmp_path):
    volume = np.zeros((400, 400, 400), np.uint8)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), tmp_path / "v.nii.gz")
    nrrd.write(str(tmp_path / "v.nrrd"), volume, compression_level=1)
    tifffile.imwrite(tmp_path / "v.tif", volume, compression="zlib", compressionargs={"level": 1})
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(volume), tmp_path / "v.mha", True, 1)
    command, root = [sys.executable, "-c", STARVED, tmp_path], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert result.stdout.count("out of memory") == 4, result
