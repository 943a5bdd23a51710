"""Trained readouts, which turn a backbone's feature maps (finest first) into logits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from secure_fl.config.model import ModelConfig
from secure_fl.config.outputs import Outputs
from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.models.adapters import CONVOLUTIONS

_WIDTH = 32
_SHALLOW_WIDTH = 8
_DETAIL_WIDTH = 8
# The share of the backbone's channels left out of each step, against overfitting to few patients.
_DROPOUT = 0.25
# In log-odds. Most of a scan is background, which would take many steps to learn.
_BACKGROUND_ODDS = 2.0
# Keeps a channel that is nearly constant over an image from being blown up.
_VARIANCE_FLOOR = 1e-2


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(x.shape[2:]) == tuple(size):
        return x
    return F.interpolate(x, size=list(size), mode="bilinear" if len(size) == 2 else "trilinear")


@torch.no_grad()
def bias_to_background(head: nn.Module, outputs: Outputs) -> None:
    bias = head.get_parameter("bias")
    if outputs.has_background:
        bias.zero_()[0] = _BACKGROUND_ODDS
    else:
        bias.fill_(-_BACKGROUND_ODDS)


class Decoder(nn.Module):
    """A feature pyramid: from the coarsest map to the finest, add and refine."""

    def __init__(
        self, channels: Sequence[int], width: int, classes: int, size: Sequence[int]
    ) -> None:
        super().__init__()
        conv = CONVOLUTIONS[len(size)]
        self.size = tuple(size)
        self.lateral = nn.ModuleList(conv(count, width, 1) for count in channels)
        self.refine = nn.ModuleList(
            nn.Sequential(
                conv(width, width, 3, padding=1), nn.GroupNorm(math.gcd(width, 4), width), nn.ReLU()
            )
            for _ in channels
        )
        self.head = conv(width, classes, 1)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        x: Tensor | None = None
        for level in reversed(range(len(maps))):
            lateral = self.lateral[level](maps[level].contiguous())
            merged = lateral if x is None else lateral + resize(x, lateral.shape[2:])
            x = self.refine[level](merged.contiguous())
        return resize(self.head(x), self.size)


class DetailedDecoder(nn.Module):
    """The pyramid, then two narrow convolutions at full resolution, for small and thin structures.

    The first map is the image itself. Three things keep this path from collapsing to background:
    each channel is normalised by itself, the head starts biased to the background, and the
    pyramid's output also reaches the head directly.
    """

    def __init__(
        self, channels: Sequence[int], width: int, outputs: Outputs, size: Sequence[int]
    ) -> None:
        super().__init__()
        conv = CONVOLUTIONS[len(size)]
        self.dropout = (nn.Dropout2d if len(size) == 2 else nn.Dropout3d)(_DROPOUT)
        self.pyramid = Decoder(channels[1:], width, _DETAIL_WIDTH, size)
        self.edges, self.refine = (
            nn.Sequential(
                conv(count, _DETAIL_WIDTH, 3, padding=1),
                nn.GroupNorm(_DETAIL_WIDTH, _DETAIL_WIDTH),
                nn.ReLU(),
            )
            for count in (channels[0], _DETAIL_WIDTH)
        )
        self.head = conv(_DETAIL_WIDTH, len(outputs), 1)
        bias_to_background(self.head, outputs)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        coarse = self.pyramid([self.dropout(x) for x in maps[1:]])
        fine = self.refine(coarse + self.edges(maps[0].contiguous()))
        logits: Tensor = self.head(coarse + fine)
        return logits


class ShallowDecoder(nn.Module):
    """One hidden layer on all maps, made for DP, where every weight gets the same noise.

    Each channel is standardised over its own image. Otherwise the channels' means take up most of
    a clipped gradient, and turn the noise in the weights into an offset of the whole mask.
    """

    def __init__(
        self, channels: Sequence[int], width: int, classes: int, size: Sequence[int]
    ) -> None:
        super().__init__()
        conv = CONVOLUTIONS[len(size)]
        self.size = tuple(size)
        self.lateral = nn.ModuleList(conv(count, width, 1) for count in channels)
        self.head = conv(width, classes, 1)
        with torch.no_grad():
            # A few noisy steps could not undo a random start of the usual size.
            for parameter in self.lateral.parameters():
                parameter.mul_(0.1)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        # Each map counts twice the next coarser one, in which noise averages out less.
        parts = [
            2 ** (len(maps) - 1 - level) * resize(lateral(_standardised(x)), maps[0].shape[2:])
            for level, (lateral, x) in enumerate(zip(self.lateral, maps, strict=True))
        ]
        return resize(self.head(F.relu(sum(parts[1:], parts[0]))), self.size)


def _standardised(x: Tensor) -> Tensor:
    return F.layer_norm(x.contiguous(), x.shape[2:], eps=_VARIANCE_FLOOR)


class Classifier(nn.Module):
    """A linear layer on the mean and the peak of learned detectors on every map."""

    def __init__(self, channels: Sequence[int], width: int, classes: int, dims: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(CONVOLUTIONS[dims](count, width, 1) for count in channels)
        self.head = nn.Linear(2 * width * len(channels), classes)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        pooled = []
        for lateral, x in zip(self.lateral, maps, strict=True):
            found = F.relu(lateral(x.contiguous())).flatten(2)
            pooled += [found.mean(2), found.amax(2)]
        logits: Tensor = self.head(F.layer_norm(torch.cat(pooled, dim=1), [self.head.in_features]))
        return logits


def image_for_readout(model: ModelConfig, images: Tensor) -> tuple[Tensor, ...]:
    """The image as a first map, if the decoder reads it."""
    return (4 * images - 2,) if model.decoder == "detailed" else ()


def with_decoder_named(config: StudyConfig) -> StudyConfig:
    """Spell out the decoder, so that the model stays the same without `dp` or in another study."""
    model = config.model
    if model.decoder or not (config.outputs.per_pixel and model.has_decoder):
        return config
    decoder = "shallow" if any(map(config.dp_at, config.site_names)) else "pyramid"
    return config.model_copy(update={"model": model.model_copy(update={"decoder": decoder})})


def make_readout(
    config: StudyConfig, channels: Sequence[int]
) -> Decoder | DetailedDecoder | ShallowDecoder | Classifier:
    """`channels` are those of the backbone's maps. `detailed` reads the image before them."""
    model, classes, size = with_decoder_named(config).model, len(config.outputs), config.image_size
    if not config.outputs.per_pixel:
        if model.decoder:
            raise ConfigError("model.decoder: it has no effect on classification. Remove it")
        return Classifier(channels, model.width or _WIDTH, classes, len(size))
    if model.decoder == "shallow":
        return ShallowDecoder(channels, model.width or _SHALLOW_WIDTH, classes, size)
    if model.decoder == "detailed":
        channels = [config.input_channels, *channels]
        return DetailedDecoder(channels, model.width or _WIDTH, config.outputs, size)
    return Decoder(channels, model.width or _WIDTH, classes, size)
