"""Reading a mask, in any format, onto the grid of its image."""

from pathlib import Path

from secure_fl.data.formats.align import onto
from secure_fl.data.formats.files import is_read_as_dicom, read_scan, reading
from secure_fl.data.formats.scan import Geometry, Scan


def read_mask(path: Path, image: Geometry) -> Scan:
    """Read a mask file, a DICOM SEG or RTSTRUCT, or a folder of those. Raises only `Unusable`.

    The result has the image's shape. Its notes are about the image, and say how the two were
    lined up.
    """
    with reading():
        if is_read_as_dicom(path):
            # A study of PNG files need not wait for the DICOM decoders to load.
            from secure_fl.data.formats import dicom, outlines

            if dicom.is_outline(path):
                return outlines.read(path, image)
        return onto(read_scan(path, len(image.shape), mask=True), image)
