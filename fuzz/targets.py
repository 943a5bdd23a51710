"""Our parsers, each as a function of bytes that may raise only its documented error.

Fuzzed bytes would never pass a signature, so some modes sign them first, as a faulty peer would.
"""

import copy
import hashlib
import json
import re
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import numpy as np

from fuzz.jobs import Jobs
from fuzz.network import Polls, Requests
from secure_fl.config.layout import LayoutConfig
from secure_fl.config.load import load_config
from secure_fl.crypto.identity import Identity
from secure_fl.crypto.schemes import DENSE
from secure_fl.crypto.secret_key import SecretKey
from secure_fl.data.cases import Concerns
from secure_fl.data.formats.scan import Unusable
from secure_fl.data.layouts.manifest import read_manifest
from secure_fl.errors import ConfigError
from secure_fl.files.records import StorageError
from secure_fl.lab.benchmarks.crypto_study import BareStudy, random_weights, sum_of_weights
from secure_fl.protocol import wire
from secure_fl.protocol.aggregator import Aggregator
from secure_fl.protocol.decisions import read_decision
from secure_fl.protocol.errors import PeerError
from secure_fl.protocol.position import Position, read_position
from secure_fl.protocol.session import Session
from secure_fl.protocol.sums import Turn
from secure_fl.storage import chain
from secure_fl.storage.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from secure_fl.storage.policy_file import load_policy

_SUM, _VALUES = sum_of_weights(Turn(1, 0), 0, 7), {"weights": random_weights(7, seed=0)}
_KEY_FRAME = 256


def _confined(data: bytes) -> bytes:
    """Without absolute paths, home folders or climbing: paths stay in the scratch folder."""
    return re.sub(rb"(?<![0-9a-z])[/\\]+|~|\.\.+", b"_", data)


class Messages:
    """The first byte is 0 for a whole message, or else the kind whose body follows."""

    def __init__(self, folder: Path) -> None:
        self._study = BareStudy(2)
        self._handshakes = [self._study.handshake(site) for site in self._study.roster.sites]
        self._hellos = [handshake.hello for handshake in self._handshakes]
        self._keys = [handshake.join(self._hellos) for handshake in self._handshakes]
        self._confirmed = [copy.copy(handshake) for handshake in self._handshakes]
        self._confirmations = [handshake.confirm(self._keys) for handshake in self._confirmed]
        self._aggregator = Aggregator(self._study.roster, self._study.terms.config, self._hellos)
        self._epoch = self._aggregator.epoch

    def seeds(self) -> list[bytes]:
        session = self._session(0)
        uploads = [next(self._session(index).contribute(_SUM, _VALUES)) for index in (0, 1)]
        self._aggregator.begin(_SUM.turn)
        for upload in uploads:
            self._aggregator.add(upload)
        whole = [self._hellos[0], self._keys[0], self._confirmations[0], uploads[0]]
        whole += self._aggregator.sums()[0]
        whole.append(session.sign(wire.Kind.DECISION, _SUM.turn, b"\1"))
        whole.append(session.sign(wire.Kind.POSITION, _SUM.turn, Position().body()))
        bodies = [bytes([m.kind]) + m.body for m in map(wire.parse, whole)]
        return [b"\0" + message for message in whole] + bodies

    def __call__(self, data: bytes) -> None:
        message = self._envelope(data)
        kind, study, epoch = wire.describe(message).kind, self._study, self._epoch.id
        with suppress(PeerError):
            if kind == "hello":
                Aggregator(study.roster, study.terms.config, [message, self._hellos[1]])
            elif kind == "keys":
                copy.copy(self._handshakes[1]).confirm([message, self._keys[1]])
            elif kind == "confirm":
                copy.copy(self._confirmed[1]).finish([message, self._confirmations[1]])
            elif kind == "sum":
                self._session(0).open(_SUM, [message], _VALUES, whole=True)
            elif kind == "position":
                read_position(wire.receive(message, study.roster, wire.Kind.POSITION, epoch=epoch))
            elif kind == "decision":
                read_decision(study.roster, message, epoch)
            else:
                self._aggregator.begin(_SUM.turn)
                self._aggregator.add(message)
                self._aggregator.sums()

    def _envelope(self, data: bytes) -> bytes:
        if not data or not 1 <= data[0] <= len(wire.Kind):
            return data[1:]
        kind, site = wire.Kind(data[0]), self._epoch.dealer
        cohort = 0 if kind.word in ("upload", "sum", "position") else None
        sender = site * kind.signed
        message = wire.Message(kind, self._epoch.id, data[1:], sender, _SUM.turn, cohort)
        identity = self._study.identities[site]
        return wire.sign(message, identity) if kind.signed else wire.encode(message)

    def _session(self, index: int) -> Session:
        """A new one each time, which no real site may make: it would forget a rejected sum."""
        return copy.copy(self._confirmed[index]).finish(self._confirmations)


class Keys:
    """What a faulty dealer may seal to a site in place of a BFV key."""

    def __init__(self, folder: Path) -> None:
        self._intact = SecretKey.generate(DENSE).to_bytes()

    def seeds(self) -> list[bytes]:
        return [self._intact[:_KEY_FRAME] + self._intact[-_KEY_FRAME:]]

    def __call__(self, data: bytes) -> None:
        """The bytes replace the key's two ends, since its middle is only coefficients."""
        middle = self._intact[_KEY_FRAME:-_KEY_FRAME]
        with suppress(ValueError):
            SecretKey.from_bytes(DENSE, data[:_KEY_FRAME] + middle + data[_KEY_FRAME:])


class Journals:
    """The first byte chooses: the journal's bytes, its head's, or the fields of a signed line."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._identity = folder, Identity.generate()
        self._paths = folder / chain.JOURNAL, folder / chain.HEAD
        journal = chain.Journal(folder, self._identity)
        journal.record("sent", kind="upload", size=3)
        journal.sync()
        self._intact = [path.read_bytes() for path in self._paths]

    def seeds(self) -> list[bytes]:
        fields = b'{"version":1,"time":"t","event":"received","size":3,"list":[1.5,null]}'
        return [b"\0" + self._intact[0], b"\1" + self._intact[1], b"\2" + fields]

    def __call__(self, data: bytes) -> None:
        mode, contents = sum(data[:1]) % 3, list(self._intact)
        if mode < 2:
            contents[mode] = data[1:]
        else:
            with suppress(ValueError, TypeError, RecursionError):
                link = {"seq": 2, "prev": hashlib.sha256(contents[0]).hexdigest()}
                fields = {**link, **json.loads(data[1:])}
                contents[0] += chain._signed(fields, self._identity, chain._LINE_LABEL)
        for path, content in zip(self._paths, contents, strict=True):
            path.write_bytes(content)
        with suppress(StorageError):
            chain.Journal(self._folder, self._identity)


class Checkpoints:
    """The first byte is odd to have the length of the header put right."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "checkpoint"

    def seeds(self) -> list[bytes]:
        arrays = {"w": np.ones((2, 2), np.float32), "n": np.array(3), "none": np.ones(0, bool)}
        write_checkpoint(self._path, Checkpoint(1, arrays, {"step": 2}))
        return [bytes([mode]) + self._path.read_bytes() for mode in (0, 1)]

    def __call__(self, data: bytes) -> None:
        content = data[1:]
        if sum(data[:1]) % 2:
            header, brace, arrays = content[8:].rpartition(b"}")
            content = len(header + brace).to_bytes(8, "little") + header + brace + arrays.lstrip()
        self._path.write_bytes(content)
        with suppress(StorageError):
            read_checkpoint(self._path)


class Manifests:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "manifest.csv"

    def seeds(self) -> list[bytes]:
        text = 'image,label,patient,split\na.png,"a m.png",="007",train\n# note\nd/b.png,m,2,Val\n'
        channels = b"Image;image_2;class\r\na.nii;b.nii;x\r\n"
        return [text.encode(), text.encode("utf-16"), channels]

    def __call__(self, data: bytes) -> None:
        self._path.write_bytes(_confined(data))
        with suppress(Unusable):
            task = ("segmentation", "classification", "multilabel")[len(data) % 3]
            read_manifest(self._path, task, LayoutConfig(), lambda _: False, Concerns())


class Configurations:
    """A study file and, after a byte of 1, one `--set`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "study.yaml"

    def seeds(self) -> list[bytes]:
        small = (
            b"classes: [a, b]\nimage_size: [32, 32]\ndp: {epsilon: 8, delta: 1.0e-5}\nsites:\n"
            b"- &s {name: x, data: d, part: 1/3, fault: noise, label_map: {0: a}}\n"
            b"- {<<: *s, name: y}\ncohorts: [[x], [y]]\nallow_peer_visibility: true\n"
        )
        demo = files("secure_fl.config").joinpath("demo.yaml").read_bytes()
        return [demo, small, small + b"\1sites[0].dp.epsilon=2"]

    def __call__(self, data: bytes) -> None:
        content, _, override = _confined(data).partition(b"\1")
        self._path.write_bytes(content)
        overrides = [override.decode(errors="surrogateescape")] if override else []
        with suppress(ConfigError):
            load_config(self._path, overrides).digest()


class Policies:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def seeds(self) -> list[bytes]:
        roster = f"roster:\n  a: ed25519:{'ab' * 32}\ncohorts: [[a]]\n"
        return [f"version: 1\nsite: a\ndata: d\nshare_metrics: true\n{roster}".encode()]

    def __call__(self, data: bytes) -> None:
        (self._folder / "policy.yaml").write_bytes(_confined(data))
        with suppress(ConfigError):
            load_policy(self._folder)


TARGETS = {
    target.__name__.lower(): target
    for target in (
        Messages,
        Keys,
        Journals,
        Checkpoints,
        Manifests,
        Configurations,
        Policies,
        Requests,
        Polls,
        Jobs,
    )
}
