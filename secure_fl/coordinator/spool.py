"""Parcels on the coordinator's disk, so that its memory holds only the message being added."""

import secrets
import shutil
import weakref
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from secure_fl.federation.steps import Parcel
from secure_fl.network.bodies import PartList, RequestRefused
from secure_fl.network.limits import PART_BYTES
from secure_fl.network.parts import list_parts, part_size


class SpooledParcel(Sequence[bytes]):
    """A parcel in one file, which is deleted with the last reference to this object."""

    def __init__(self, path: Path, listed: PartList) -> None:
        self._path, self.listed = path, listed
        self._starts = [0, *accumulate(listed.sizes)][:-1]
        self._indices: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(listed.parts):
            self._indices[name].append(index)
        self.missing = dict.fromkeys(listed.parts)
        """The parts that have not arrived, in order."""
        path.touch(mode=0o600)
        weakref.finalize(self, path.unlink, missing_ok=True)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        """One message, read from the file."""
        return self._read(self._starts[index], self.listed.sizes[index])

    def holds(self, name: str) -> bool:
        return name in self._indices

    def write_part(self, name: str, part: bytes) -> None:
        """Store a part. The caller has checked that `name` is its hash."""
        if any(part_size(self.listed, index) != len(part) for index in self._indices[name]):
            raise RequestRefused("malformed")
        with self._path.open("r+b") as file:
            for index in self._indices[name]:
                file.seek(index * PART_BYTES)
                file.write(part)
        self.missing.pop(name, None)

    def read_part(self, name: str) -> bytes:
        return self._read(self._indices[name][0] * PART_BYTES, PART_BYTES)

    def write(self, parcel: Parcel) -> None:
        with self._path.open("wb") as file:
            file.writelines(parcel)
        self.missing.clear()

    def _read(self, start: int, size: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(size)


class Spool:
    """Holds only ciphertexts and public messages, and nothing that a restart needs."""

    def __init__(self, folder: Path, quota: int) -> None:
        self._folder, self._quota = folder, quota
        self._held: dict[str, weakref.WeakSet[SpooledParcel]] = defaultdict(weakref.WeakSet)
        self.close()
        folder.mkdir(mode=0o700)

    def store(self, parcel: Parcel) -> SpooledParcel:
        """Keep what the aggregator has made."""
        spooled = self._new(list_parts(parcel))
        spooled.write(parcel)
        return spooled

    def reserve(self, site: str, listed: PartList) -> SpooledParcel:
        """Make room for a site's upload, within its quota."""
        if listed.size + sum(each.listed.size for each in self._held[site]) > self._quota:
            raise RequestRefused("quota")
        spooled = self._new(listed)
        self._held[site].add(spooled)
        return spooled

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _new(self, listed: PartList) -> SpooledParcel:
        return SpooledParcel(self._folder / secrets.token_hex(16), listed)
