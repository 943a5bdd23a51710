"""Small generated image files, and studies on them."""

import nibabel
import numpy as np
import pydicom
from PIL import Image
from pydicom import uid

from secure_fl.config.study import StudyConfig
from secure_fl.data.layouts.split import KeptSplit
from secure_fl.data.prepare.pipeline import Recipe, prepare_pixels
from secure_fl.data.samples import Sample
from secure_fl.data.site import load_site
from secure_fl.data.survey import survey_site
from tests.studies import TINY_UNET

# Anisotropic, with axes that run left, back and up.
LPS = np.array([[-0.7, 0, 0, 10], [0, -0.9, 0, 20], [0, 0, 3.0, -5], [0, 0, 0, 1]])


def scene(number=0, shape=(12, 16)):
    """An 8-bit image and the mask of a bright box in it, which no flip or swap leaves in place."""
    rng = np.random.default_rng(number)
    mask = np.zeros(shape, np.uint8)
    mask[tuple(slice(n // 8, n // 2 + int(rng.integers(1 + n // 5))) for n in shape)] = 1
    return (rng.integers(0, 60, shape) + 180 * mask).astype(np.uint8), mask


def save(path, array, affine=LPS, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name:
        nibabel.save(nibabel.Nifti1Image(array, affine), path)
    else:
        (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(path, **options)
    return path


def paired(folder, count=6, shape=(12, 16), suffix=".png", first=0):
    """`images/cN` and `labels/cN`."""
    for number in range(first, first + count):
        image, mask = scene(number, shape)
        save(folder / "images" / f"c{number}{suffix}", image)
        save(folder / "labels" / f"c{number}{suffix}", mask)
    return folder


def manifest(folder, rows, header="image,label,patient,split"):
    """Each row is the number of a case of `paired`, then the other cells."""
    lines = [",".join([f"images/c{n}.png", f"labels/c{n}.png", *rest]) for n, *rest in rows]
    (folder / "list.csv").write_text("\n".join([header, *lines]) + "\n")
    return folder / "list.csv"


def dicom(path, pixels, shades="MONOCHROME2", bits=None, **tags):
    file = pydicom.Dataset()
    file.SOPClassUID, file.SeriesInstanceUID = uid.MRImageStorage, "1.2.3"
    file.set_pixel_data(np.ascontiguousarray(pixels), shades, bits or 8 * pixels.itemsize)
    for keyword, value in tags.items():
        setattr(file, keyword, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def series(folder, volume, numbered=False, **tags):
    """The DICOM form of `volume` under `LPS`, with names and numbers out of order."""
    for number, depth in enumerate(np.random.default_rng(0).permutation(volume.shape[2])):
        dicom(
            folder / f"IM{number}",
            volume[:, :, depth].T,
            InstanceNumber=int(depth) if numbered else number,
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            ImagePositionPatient=[-10, -20, -5 + 3 * int(depth)],
            PixelSpacing=[0.9, 0.7],
            **tags,
        )
    return folder


def study(data, site=None, **settings):
    defaults = {"classes": ["background", "organ"], "image_size": [12, 16], "model": TINY_UNET}
    sites = [{"name": "here", "data": str(data), **(site or {})}]
    return StudyConfig.model_validate({**defaults, "sites": sites, **settings})


def recipe(**settings):
    return Recipe.of(study(".", **settings))


def prepare_image(scan, plan):
    pixels, grid = prepare_pixels(scan, plan)
    return Sample(pixels, np.zeros((), np.uint8), plan.channels).image, grid


def load(data, site=None, folder=None, **settings):
    config = study(data, site, **settings)
    return load_site(config, config.sites[0], folder)


def concerns(data, site=None, **settings):
    config = study(data, site, **settings)
    return survey_site(config, config.sites[0], KeptSplit(), None).concerns


def by_name(data):
    splits = (data.train, data.val, data.test)
    return {
        o.name: s for split in splits for o, s in zip(split.origins, split.samples, strict=True)
    }


def sides(data):
    return {
        o.patient: side for side in ("train", "val", "test") for o in getattr(data, side).origins
    }
