"""Cut a parcel into parts that are named by their hashes, and put it together again."""

import hashlib
from collections.abc import Iterable, Iterator

from secure_fl.federation.steps import Parcel
from secure_fl.network.bodies import PartList
from secure_fl.network.limits import PART_BYTES


def name_of(part: bytes) -> str:
    return hashlib.sha256(part).hexdigest()


def cut(parcel: Parcel) -> Iterator[bytes]:
    whole, rest = divmod(sum(map(len, parcel)), PART_BYTES)
    return _recut(parcel, [PART_BYTES] * whole + [rest] * bool(rest))


def list_parts(parcel: Parcel) -> PartList:
    return PartList(sizes=tuple(map(len, parcel)), parts=tuple(map(name_of, cut(parcel))))


def assemble(listed: PartList, parts: Iterable[bytes]) -> Parcel:
    """The parts must have the lengths that `part_size` gives."""
    return tuple(_recut(parts, listed.sizes))


def part_size(listed: PartList, index: int) -> int:
    return min(PART_BYTES, listed.size - index * PART_BYTES)


def _recut(pieces: Iterable[bytes], sizes: Iterable[int]) -> Iterator[bytes]:
    """The same bytes in pieces of other sizes, without ever holding all of them twice."""
    source, rest = iter(pieces), memoryview(b"")
    for size in sizes:
        taken = []
        while size > len(rest):
            taken.append(rest)
            size -= len(rest)
            rest = memoryview(next(source))
        yield b"".join([*taken, rest[:size]])
        rest = rest[size:]
