"""Sending what a page offers. A request names an offer, and never a path."""

import asyncio
import io
import re
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiohttp import web

from secure_fl.console.guard import POLICY, STORED_PAGE

_TYPES = {
    ".csv": "text/csv",
    ".html": "text/html",
    ".json": "application/json",
    ".png": "image/png",
}


@dataclass(frozen=True)
class Offer:
    """A file, or a folder that is sent as a zip archive."""

    path: Path
    saved_as: str


def offers(folder: Path, names: Iterable[str]) -> dict[str, Offer]:
    """Offer those of `names` that `folder` holds, by the names that they have in addresses."""
    found = {}
    for name in names:
        path = folder / name
        if lies_in(folder, path) and path.is_file() == (path.suffix in _TYPES):
            key = name.replace("/", "-") + ".zip" * path.is_dir()
            found[key] = Offer(path, re.sub(r"[^A-Za-z0-9._-]", "_", f"{folder.name}-{key}"))
    return found


def lies_in(folder: Path, path: Path) -> bool:
    """Whether `path` is a file or folder that no symbolic link below `folder` leads to."""
    direct = folder.resolve() / path.relative_to(folder)
    return (path.is_file() or path.is_dir()) and path.resolve() == direct


async def send(request: web.Request, offer: Offer) -> web.StreamResponse:
    """Show a page or picture, unless the address ends in `?save`. Save anything else."""
    kind = _TYPES.get(offer.path.suffix, "application/zip")
    shown = kind in ("text/html", "image/png") and "save" not in request.query
    disposition = f'{"inline" if shown else "attachment"}; filename="{offer.saved_as}"'
    headers = {POLICY: STORED_PAGE, "Content-Type": kind, "Content-Disposition": disposition}
    if offer.path.is_file():
        return web.Response(body=await asyncio.to_thread(offer.path.read_bytes), headers=headers)
    response, loop = web.StreamResponse(headers=headers), asyncio.get_running_loop()
    await response.prepare(request)

    def write(data: bytes) -> None:
        asyncio.run_coroutine_threadsafe(response.write(data), loop).result()

    try:
        await asyncio.to_thread(_archive, offer, _Stream(write))
    except OSError:
        # The browser must see a failed download, and not a complete archive that lacks a file.
        if request.transport:
            request.transport.abort()
    return response


class _Stream(io.RawIOBase):
    """Lets an archive go straight to the browser, so that no copy of a model lands on the disk."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write

    def write(self, data: Any) -> int:
        self._write(bytes(data))
        return len(data)


def _archive(offer: Offer, stream: _Stream) -> None:
    top = Path(offer.saved_as).stem
    with zipfile.ZipFile(stream, "w", strict_timestamps=False) as archive:
        for path in sorted(offer.path.rglob("*")):
            if path.is_file() and lies_in(offer.path, path):
                archive.write(path, top / path.relative_to(offer.path))
