"""The console's HTTP server. It listens on loopback only, in a thread of its own."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

from aiohttp import web

from secure_fl.console.guard import LOOPBACK, Guard, add_headers
from secure_fl.console.pages import render
from secure_fl.console.parties import parties_in
from secure_fl.console.routes import Routes
from secure_fl.errors import InputError

_LARGEST_FORM = 2**16
_CLOSING_SECONDS = 5
# A log of requests would hold the secret, and a stranger could fill it.
_SILENT = logging.Logger("secure_fl.console", logging.CRITICAL + 1)


def listen(port: int) -> socket.socket:
    """Take `port` on loopback; 0 takes any that is free."""
    remedy = "Choose another --port, or leave it out to get a free one."
    # Browsers leave port 80 out of the host's name, and refuse many others below 1024.
    if port and not 1024 <= port <= 65535:
        raise InputError(f"--port: {port} is not between 1024 and 65535. {remedy}")
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError:
        raise InputError(f"--port: {port} is in use, or not allowed. {remedy}") from None


@contextlib.contextmanager
def serving(folder: Path, listener: socket.socket) -> Iterator[Guard]:
    """Show `folder` until the block ends, and yield the guard, which has the link."""
    guard = Guard(listener.getsockname()[1])
    routes = Routes(parties_in(folder), guard.root)
    app = web.Application(
        middlewares=[guard.middleware(render("locked.html")), routes.errors],
        client_max_size=_LARGEST_FORM,
    )
    app.add_routes(routes.table())
    app.on_response_prepare.append(add_headers)
    runner = web.AppRunner(app, access_log=None, logger=_SILENT, shutdown_timeout=1)
    stop = threading.Event()

    async def serve() -> None:
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            await asyncio.to_thread(stop.wait)
        finally:
            await runner.cleanup()

    # The socket is listening already, so a browser that comes early only waits.
    thread = threading.Thread(target=asyncio.run, args=(serve(),), name="console", daemon=True)
    thread.start()
    try:
        yield guard
    finally:
        stop.set()
        thread.join(_CLOSING_SECONDS)
        routes.close()
