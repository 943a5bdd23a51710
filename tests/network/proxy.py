"""An HTTP relay that can break what passes through it, and can be a proxy that inspects TLS."""

import contextlib
import http.client
import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from secure_fl.network.signing import SIGNATURE_HEADER


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: bytes
    status: int | None = None
    response: bytes = b""

    @property
    def site(self):
        return self.headers.get(SIGNATURE_HEADER, "").partition(" ")[0]


class Relay(ThreadingHTTPServer):
    """Passes requests to `connect()`. `meddle(seen)` may change one, or return its fate:

    down            the connection is closed, and nothing is passed on
    cut_upload      half of the request's body is passed on
    cut_download    half of the response's body is passed back
    lose_response   the request is passed on, and no response comes back
    repeat          the request is passed on twice; `repeats` holds the second status
    a number        the relay itself answers with that status

    With `tls`, it answers CONNECT and reads what is inside, as a proxy that inspects TLS does.
    """

    daemon_threads = True

    def __init__(self, connect, tls=None, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.connect, self.tls, self.meddle = connect, tls, lambda seen: None
        self.seen, self.repeats, self.tunnel_status = [], [], 200
        self.refusal_headers, self.logins = {}, []
        self.url = f"http://{host}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def server_bind(self):
        # The inherited method would look up this machine's name.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def handle_error(self, request, client_address):
        """Broken connections are the point."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        self.server.logins.append(self.headers["Proxy-Authorization"])
        self._reply(self.server.tunnel_status, self.server.refusal_headers, None)
        self.close_connection = self.server.tunnel_status != 200
        if not self.close_connection:
            self.request = self.server.tls.wrap_socket(self.request, server_side=True)
            self.setup()

    def _relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        seen = Seen(self.command, self.path, dict(self.headers), body)
        fate = self.server.meddle(seen)
        self.server.seen.append(seen)
        if isinstance(fate, int):
            return self._reply(fate, self.server.refusal_headers, b"from the relay")
        if fate == "down":
            raise ConnectionError
        seen.status, headers, seen.response = self._forward(seen, fate)
        if fate == "repeat":
            self.server.repeats.append(self._forward(seen, fate)[0])
        if fate == "lose_response":
            raise ConnectionError
        return self._reply(seen.status, headers, seen.response, cut=fate == "cut_download")

    do_GET = do_POST = do_PUT = _relay

    def _forward(self, seen, fate):
        with contextlib.closing(self.server.connect()) as upstream:
            upstream.putrequest(seen.method, seen.path, skip_host=True, skip_accept_encoding=True)
            for name, value in seen.headers.items():
                upstream.putheader(name, value)
            upstream.endheaders(
                seen.body[: len(seen.body) // 2] if fate == "cut_upload" else seen.body
            )
            if fate == "cut_upload":
                raise ConnectionError
            response = upstream.getresponse()
            ours = {k: v for k, v in response.getheaders() if k.startswith("Secure-FL")}
            return response.status, ours, response.read()

    def _reply(self, status, headers, body, cut=False):
        self.send_response_only(status)
        for name, value in headers.items():
            for each in value if isinstance(value, list) else [value]:
                self.send_header(name, each)
        if body is not None:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body or b"")
        if cut:
            self.connection.shutdown(socket.SHUT_RDWR)


def plain(port):
    """A `connect` for a port on loopback. `port` is called each time, since it may change."""
    return lambda: http.client.HTTPConnection("127.0.0.1", port(), timeout=120)
