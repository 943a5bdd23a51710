"""The probe with a decoder beside its readout. Only `in-house/` can afford that many weights."""

import math

from torch import Tensor, nn

from secure_fl.config.outputs import Outputs
from secure_fl.models.decoder import DetailedDecoder, resize
from secure_fl.models.network import Features, Network
from secure_fl.models.probe import Probe
from secure_fl.models.probe_context import fine_size, stretched

WITH_DECODER = "with_decoder"
"""In a probe's description: it is a `DecodedProbe`."""
_WIDTH = 32
_GAIN = 2.0
"""Gives a channel of the centred tokens a deviation of about 1."""


class DecodedProbe(Network):
    """The mean of the logits of a probe for masks, and of a decoder of the same features."""

    def __init__(self, probe: Probe, outputs: Outputs) -> None:
        super().__init__()
        self.probe, self._coarse = probe, [math.ceil(side / 2) for side in probe.grid]
        channels, size = [1, probe.width, probe.width], fine_size(probe.size, probe.grid)
        self.decoder = DetailedDecoder(channels, _WIDTH, outputs, size)
        self.decoder.to(probe.centre.weight.device)
        self.architecture = {**probe.architecture, WITH_DECODER: True}
        self.history, self.input_shape = probe.history, probe.input_shape

    @property
    def head(self) -> nn.Module:
        return self.decoder.head

    def by_class(self) -> list[nn.Module]:
        return [self.head, *self.probe.by_class()]

    def encode(self, images: Tensor) -> Features:
        return self.probe.encode(images)

    def decode(self, features: Features) -> Tensor:
        return (self.probe.decode(features) + self.by_decoder(features)) / 2

    def by_decoder(self, features: Features) -> Tensor:
        tokens = _GAIN * self.probe.centred(features[0])
        maps = (features[1], tokens, resize(tokens, self._coarse))
        return stretched(self.decoder(maps), self.probe.size)
