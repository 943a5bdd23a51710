"""A gate's parser of what its job sends."""

import io
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from secure_fl.federation import work


class Jobs:
    """The first byte is odd to have the length of the header put right."""

    def __init__(self, folder: Path) -> None:
        pass

    def seeds(self) -> list[bytes]:
        messages = [
            work.Work(),
            work.SecureSum(name="weights", arrays={"values": np.zeros(3, np.float32)}),
            work.Noise(kind="gradients", arrays={"a": np.zeros(2), "b": np.zeros(1, np.int64)}),
            work.Taken(accepted={0: True}),
            work.Loaded(device="cpu", merged=None, stored=1),
            work.Failed(code="data"),
        ]
        sized = b'["Work", {}, [["a", "int64", %d]]]'
        extremes = [sized % 2**55, sized % 2**70, b"[" * 10**4 + b"]"]
        whole = [bytes([mode]) + _encoded(message) for message in messages for mode in (0, 1)]
        return whole + [b"\1size" + header for header in extremes]

    def __call__(self, data: bytes) -> None:
        content = data[1:]
        if sum(data[:1]) % 2:
            content = (content[4:].rfind(b"]") + 1).to_bytes(4, "big") + content[4:]
        with suppress(ValueError, EOFError):
            work.receive(SimpleNamespace(recv_into=io.BytesIO(content).readinto))


def _encoded(message: work.Work) -> bytes:
    sent = io.BytesIO()
    work.send(SimpleNamespace(sendall=sent.write), message)
    return sent.getvalue()
