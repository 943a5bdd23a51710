"""The segments of a binary, fractional or label map DICOM segmentation, frame by frame.

highdicom's reader is not used: it refuses tilted series, and files that lack a required attribute.

A label map's background is its PixelPaddingValue, else the segment called so, else 0. Fractions
above half count.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secure_fl.data.formats.dicom_frames import Frame
from secure_fl.data.formats.layers import Structure
from secure_fl.data.formats.scan import Segment, Unusable

FAINT = "are fractional, and nowhere above half. Export them as a binary SEG"
OWN_SCALE = "are fractional, with values that do not fit the stated maximum. The highest is taken"
REPEATED = "have differing frames at one place, as of several times or readers. They are merged"
DRIFT = "drift sideways, as if each frame were padded to a new byte. See that they fit the image"
_AGAIN = "Export it again"


class SegPixels:
    def __init__(self, path: Path, header: Any) -> None:
        self._header, self._kind = header, header.get("SegmentationType") or "BINARY"
        if "PixelData" not in header or self._kind not in ("BINARY", "FRACTIONAL", "LABELMAP"):
            raise Unusable(
                "holds no mask: it is cut short, or a surface. Export it as a binary SEG"
            )
        count = int(header.get("NumberOfFrames") or 1)
        if len(header.get("PerFrameFunctionalGroupsSequence", [])) > count:
            raise Unusable(f"describes more frames than it holds. {_AGAIN}")
        self.frames = [Frame(path, header, index) for index in range(count)]
        compressed = header.file_meta.TransferSyntaxUID.is_compressed
        self._packed = header.BitsAllocated == 1 and not compressed
        self._described = {int(each.SegmentNumber): each for each in header.SegmentSequence}
        if len(self._described) < len(header.SegmentSequence):
            raise Unusable(f"gives two segments the same number. {_AGAIN}")

    @cached_property
    def _strides(self) -> list[int]:
        """The bits from one frame to the next that fit the data's length, the standard's first.

        Some programs start each frame on a new byte or word.
        """
        header, length, found = self._header, len(self._header.PixelData), []
        size = header.Rows * header.Columns
        for stride in dict.fromkeys((size, size + -size % 8, size + -size % 16)):
            whole, bits = divmod(stride * len(self.frames), 8)
            spare = length - whole - bool(bits)
            overruns = bits and spare >= 0 and header.PixelData[whole] >> bits
            if (spare in (0, 1) or (spare > 0 and header.Columns % 16 == 0)) and not overruns:
                found.append(stride)
        if not found:
            raise Unusable(f"is cut short or padded: its length does not fit its frames. {_AGAIN}")
        return found

    def _unpacked(self, frame: Frame, stride: int) -> NDArray[np.uint8]:
        # pydicom misreads frames that start within a byte.
        header, (byte, bit) = self._header, divmod(frame.index * stride, 8)
        size = header.Rows * header.Columns
        packed = np.frombuffer(header.PixelData, np.uint8)[byte : byte + size // 8 + 2]
        return np.unpackbits(packed, bitorder="little")[bit : bit + size].reshape(header.Rows, -1)

    def _values(self, frame: Frame) -> NDArray[Any]:
        return self._unpacked(frame, self._strides[0]) if self._packed else frame.decode()

    def _drifts(self) -> bool:
        """Whether frames too few for their length to show any padding line up better with it."""
        if not (self._packed and self._strides[1:]):
            return False
        stacks = (
            np.array([self._unpacked(f, step) for f in self.frames]) for step in self._strides
        )
        return bool(np.argmax([(stack[1:] & stack[:-1]).sum() for stack in stacks]))

    def _full(self) -> tuple[int, bool]:
        """Return the value of a pixel wholly inside, and whether the header states another."""
        if self._kind != "FRACTIONAL":
            return 1, False
        stated = int(self._header.get("MaximumFractionalValue") or 0)
        highest = max(int(self._values(frame).max()) for frame in self.frames)
        full = highest if highest == 1 or highest > stated else stated
        return full, full != stated

    @cached_property
    def _background(self) -> int | None:
        """The number that a label map gives to what is no segment."""
        if self._kind != "LABELMAP":
            return None
        labels = {n: str(each.get("SegmentLabel")).lower() for n, each in self._described.items()}
        called_so = next((n for n, label in labels.items() if label == "background"), 0)
        stated = self._header.get("PixelPaddingValue")
        return stated if isinstance(stated, int) else called_so

    def _numbers(self, frame: Frame, look: bool) -> set[int]:
        """Return the segments that a frame shows. Unless told to `look`, those that it may show."""
        if self._kind != "LABELMAP":
            number = frame.value("ReferencedSegmentNumber")
            return (
                set(self._described) if number is None and len(self._described) == 1 else {number}
            )
        if not look:
            return set(self._described)
        held = set(np.flatnonzero(np.bincount(self._values(frame).ravel())).tolist())
        return held - {self._background} - ({0} - set(self._described))

    def _segment(self, number: int, elsewhere: bool, notes: Sequence[str]) -> Segment:
        item = self._described[number]
        codes = item.get("SegmentedPropertyTypeCodeSequence") or [{}]
        return Segment(
            str(item.get("SegmentLabel") or f"Segment {number}").strip(),
            number=number,
            author=str(self._header.get("ContentCreatorName") or ""),
            code=str(codes[0].get("CodeMeaning") or ""),
            elsewhere=elsewhere,
            notes=tuple(notes),
        )

    def structures(self, frames: Sequence[Frame], slices: Sequence[int]) -> Iterator[Structure]:
        """Yield each segment, as `frames` show it. `slices` says which slice each of them is."""
        holding = defaultdict(list)
        for frame, index in zip(frames, slices, strict=True):
            for number in self._numbers(frame, look=True):
                holding[number].append((frame, index))
        if set(holding) - set(self._described):
            raise Unusable(f"has pixels of a segment that it does not describe. {_AGAIN}")
        others = set(self.frames) - set(frames)
        elsewhere = {number for frame in others for number in self._numbers(frame, look=False)}
        full, rescaled = self._full()
        shared = [OWN_SCALE] * rescaled + [DRIFT] * self._drifts()
        for number in (each for each in self._described if each != self._background):
            pixels: dict[int, NDArray[np.bool_]] = {}
            repeated = touched = False
            for frame, index in holding[number]:
                values = self._values(frame)
                marked = values == number if self._kind == "LABELMAP" else values > full // 2
                repeated |= index in pixels and not np.array_equal(pixels[index], marked)
                touched = touched or bool(values.any())
                pixels[index] = pixels.get(index, False) | marked
            faint = touched and not (number in elsewhere or any(map(np.any, pixels.values())))
            notes = shared + [REPEATED] * repeated + [FAINT] * faint
            yield self._segment(number, number in elsewhere, notes), pixels
