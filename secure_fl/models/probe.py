"""`probe`: a linear readout of a frozen DINOv2. It suits DP, which gives every weight its noise.

A volume is encoded slice by slice, and channels beyond the third in further groups of three.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from secure_fl.config.history import USUAL_WEIGHTS
from secure_fl.config.study import StudyConfig
from secure_fl.models.adapters import CONVOLUTIONS
from secure_fl.models.decoder import resize
from secure_fl.models.network import Features, Network
from secure_fl.models.probe_context import CONTEXTS, EDGES, context, edges, guide, stretched
from secure_fl.models.trunks import Trunk, as_map, blank_trunk, pretrained_trunk

_SPREAD = 0.55
"""About how far a token lies from the centre. Tokens themselves are at most 1 long."""
_LENGTH = 10.0
"""The readout sees tokens of this length. Its bias then takes little of a clipped gradient."""
_GAIN = 4.0
"""On the logits, so that the weights stay well within `quantisation.weights`."""
LOGITS_A_WEIGHT = _LENGTH * _GAIN
"""Noise of deviation 1 in every weight makes noise of about this deviation in a logit."""

# In log-odds. Most of a scan is background, which would take many steps to learn.
_BACKGROUND_ODDS = 2.0
_USUAL_PATCHES = 14
_MOST_ENLARGED = 3
"""A patch covers at least this many pixels of the image."""
_MOST_SLICES = 16


class Probe(Network):
    """Features are taken from `centre`, or their common part would fill a clipped gradient.

    No loss trains the centre. Under joint steps, the first steps estimate it.
    """

    def __init__(self, config: StudyConfig, trunk: Trunk, copies: int) -> None:
        super().__init__()
        self.trunk, self.architecture, self.size = trunk, trunk.architecture, config.image_size
        rows, columns = (_patches(side, trunk.patch) for side in self.size[:2])
        self.grid = (rows, columns, *(min(n, _MOST_SLICES) for n in self.size[2:]))
        self.groups = math.ceil(config.input_channels / 3)
        self.width = trunk.width * self.groups * copies
        self.centre = nn.Embedding(1, self.width)
        nn.init.zeros_(self.centre.weight)

    @abstractmethod
    def mean_token(self, features: Features) -> Tensor:
        """(images, width): what `centre` should be the mean of."""

    def centred(self, tokens: Tensor) -> Tensor:
        centre = self.centre.weight.detach().view(1, -1, *[1] * (tokens.ndim - 2))
        scale = _LENGTH / _SPREAD
        return torch.add(-scale * centre, tokens, alpha=scale)

    def _tokens(self, images: Tensor, blocks: range) -> Tensor:
        """(images * slices * groups, tokens, channels): the mean of these blocks' outputs."""
        trunk, grid = self.trunk, (self.grid[0], self.grid[1])
        if len(self.grid) == 3:
            images = resize(images, (*self.size[:2], self.grid[2])).movedim(-1, 1).flatten(0, 1)
        last = self.input_shape[0] - 1
        pictures = images[:, [min(channel, last) for channel in range(3 * self.groups)]]
        pictures = pictures.reshape(-1, 3, *self.size[:2])
        tokens = trunk.embed(trunk.normalise(resize(pictures, [n * trunk.patch for n in grid])))
        total = torch.zeros_like(tokens)
        for block in range(blocks.stop):
            tokens = tokens + trunk.attend(block, tokens, grid)
            tokens = tokens + trunk.feed(block, tokens)[1]
            if block in blocks:
                total = total + F.layer_norm(tokens, (trunk.width,))
        return total / (len(blocks) * math.sqrt(self.width))


class _Segmenter(Probe):
    """A logit for each patch, corrected by a few weights that read the whole map and edges."""

    def __init__(self, config: StudyConfig, trunk: Trunk) -> None:
        super().__init__(config, trunk, copies=1)
        convolution, outputs = CONVOLUTIONS[len(self.size)], len(config.outputs)
        self.exclusive = config.outputs.exclusive
        self.readout = convolution(self.width, outputs, 1)
        self.context, self.edges = (
            convolution(outputs * count, outputs, 1, groups=outputs, bias=False)
            for count in (CONTEXTS, EDGES)
        )
        for layer in (self.readout, self.context, self.edges):
            nn.init.zeros_(layer.weight)
        with torch.no_grad():
            bias = self.readout.get_parameter("bias").fill_(-_BACKGROUND_ODDS / _GAIN)
            bias[0] *= not config.outputs.has_background
        # For masks, the last quarter of the blocks costs time and adds next to nothing.
        self.blocks = range(trunk.depth * 5 // 12, math.ceil(trunk.depth * 3 / 4))

    @property
    def head(self) -> nn.Module:
        return self.readout

    def by_class(self) -> list[nn.Module]:
        return [self.readout, self.context, self.edges]

    def mean_token(self, features: Features) -> Tensor:
        return features[0].flatten(2).mean(2)

    def encode(self, images: Tensor) -> Features:
        maps = as_map(self._tokens(images, self.blocks), (self.grid[0], self.grid[1]))
        maps = maps.reshape(-1, *self.grid[2:], self.width, *self.grid[:2])
        maps = maps.movedim(1, -1) if len(self.grid) == 3 else maps
        return maps.contiguous(), *guide(images, self.grid)

    def decode(self, features: Features) -> Tensor:
        tokens, fine, coarse = self.centred(features[0]), features[1], features[2]
        logits = _GAIN * self.readout(tokens)
        whole = context(self._odds(logits), tokens, _LENGTH)
        logits = logits + _GAIN * self.context(_LENGTH * whole)
        near = edges(self._odds(logits).sigmoid(), fine, coarse)
        logits = stretched(logits, fine.shape[2:]) + _GAIN * self.edges(_LENGTH * near)
        return stretched(logits, self.size)

    def _odds(self, logits: Tensor) -> Tensor:
        """The log-odds of each output. No gradient flows back through them."""
        logits = logits.detach().float()
        if not self.exclusive:
            return logits
        log_p = logits.log_softmax(1)
        return log_p - torch.log((1 - log_p.exp()).clamp(min=1e-5))


class _Classifier(Probe):
    """Reads the last block's class token, and the mean of its patches."""

    def __init__(self, config: StudyConfig, trunk: Trunk) -> None:
        super().__init__(config, trunk, copies=2)
        self.readout = nn.Linear(self.width, len(config.outputs))
        for parameter in self.readout.parameters():
            nn.init.zeros_(parameter)

    @property
    def head(self) -> nn.Module:
        return self.readout

    def mean_token(self, features: Features) -> Tensor:
        return features[0]

    def encode(self, images: Tensor) -> Features:
        tokens = self._tokens(images, range(self.trunk.depth - 1, self.trunk.depth))
        both = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
        return (both.reshape(-1, math.prod(self.grid[2:]), self.width).mean(1),)

    def decode(self, features: Features) -> Tensor:
        logits: Tensor = _GAIN * self.readout(self.centred(features[0]))
        return logits


def _patches(side: int, patch: int) -> int:
    return min(math.ceil(side / _MOST_ENLARGED), max(_USUAL_PATCHES, round(side / patch)))


def build_probe(config: StudyConfig, architecture: Mapping[str, Any] | None) -> Probe:
    """Build the network. With a saved `architecture` its encoder is blank, for saved weights."""
    if architecture is None:
        trunk = pretrained_trunk("dinov2", config.model.weights or USUAL_WEIGHTS["probe"])
    else:
        trunk = blank_trunk("dinov2", architecture)
    return (_Segmenter if config.outputs.per_pixel else _Classifier)(config, trunk)
