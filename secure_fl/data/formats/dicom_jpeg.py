"""A pydicom plugin that decodes, through imagecodecs, the JPEG variants that Pillow cannot.

pydicom's own plugins for lossless and 12-bit JPEG need pylibjpeg-libjpeg, which is under the GPL.
"""

from typing import Any

import imagecodecs
from pydicom import pixels, uid

_JPEG = (uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_2000 = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL)
_SYNTAXES = (*_JPEG, *_JPEG_2000, uid.HTJ2K)
_END_OF_IMAGE = b"\xff\xd9"


def is_available(syntax: str) -> bool:
    """Called by pydicom."""
    return syntax in _SYNTAXES


def decode_frame(source: bytes, runner: Any) -> bytes:
    """Called by pydicom, once its own plugins have failed."""
    if runner.transfer_syntax in _JPEG:
        if _END_OF_IMAGE not in source:
            raise ValueError("cut short")  # libjpeg would fill the rest with grey.
        # pydicom converts colours itself. Naming one space twice stops libjpeg from doing so.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        array = imagecodecs.jpeg8_decode(source, colorspace=space, outcolorspace=space)
    else:
        array = imagecodecs.jpeg2k_decode(source)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("bits_allocated", 8 * array.itemsize)
    runner.set_option("planar_configuration", 0)
    return bytes(array.tobytes())


def register() -> None:
    for syntax in _SYNTAXES:
        pixels.get_decoder(syntax).add_plugin("secure_fl", (__name__, decode_frame.__name__))
