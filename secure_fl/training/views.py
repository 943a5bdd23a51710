"""A split's images as network input: cropped, augmented, and through the frozen stage once."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from secure_fl.config.study import StudyConfig
from secure_fl.data.samples import Split
from secure_fl.liveness import note_progress
from secure_fl.models.devices import mixed_precision
from secure_fl.models.network import Features, Network
from secure_fl.prefetch import prefetched
from secure_fl.training.crops import PLAIN, Cropper, Crops, Key

Batch = tuple[Features, Tensor]

_MOST_WORKERS = 4
# A CPU reads a smaller batch faster than it hands it to a worker.
_PIXELS_FOR_WORKERS = 2**18
# With room for less of all augmented views, the cache would save little for its memory.
_WORTHWHILE_SHARE = 0.25


@dataclass
class _Cache:
    made_with: object
    entries: dict[Key, Batch] = field(default_factory=dict)
    size: int = 0


# Held by the split, so that the runs of a comparison share it and it goes when the data does.
_CACHES: WeakKeyDictionary[Split, _Cache] = WeakKeyDictionary()


class Views:
    """Batches of features and labels. They depend neither on `workers` nor on what is cached."""

    def __init__(
        self,
        split: Split,
        network: Network,
        config: StudyConfig,
        frozen: bytes,
        salt: int,
        site: str | None = None,
    ) -> None:
        """Without `site`, the images are treated as under DP if any site has it."""
        self.split, self._network, self._settings = split, network, config.training
        self._device = next(network.parameters()).device
        self._cropper = Cropper(split, config, self._device, salt)
        anywhere = any(map(config.dp_at, config.site_names))
        self._mixed = self._settings.mixed_precision and not anywhere
        # Under DP no image's features may depend on another image, even by rounding. A site without
        # DP promises no such thing, and a GPU is mostly idle on one image. On a CPU it still takes
        # one at a time, since batches would change the rounding of runs that have begun.
        exempt = site is not None and not config.dp_at(site) and self._device.type != "cpu"
        self._alone = anywhere and not exempt
        # Patches of a large image are not limited: a few would leave most of it unseen.
        self._limit = None if config.preprocessing.patches else self._settings.augmentation.views
        small = self._settings.batch_size * math.prod(config.image_size) < _PIXELS_FOR_WORKERS
        inline = small and self._device.type == "cpu"
        self.workers = 0 if inline else min(_MOST_WORKERS, torch.get_num_threads())
        """Threads that read the next batches."""
        made_with = (
            (frozen, config.model, self._device, self._mixed, self._together(cached=True)),
            (salt, self._settings.augmentation, self._settings.transforms, config.image_size),
        )
        if split not in _CACHES or _CACHES[split].made_with != made_with:
            _CACHES[split] = _Cache(made_with)
        self._cache = _CACHES[split]

    def forget(self) -> None:
        """Start an empty cache that no other run shares, after a change to the frozen stage."""
        self._cache = _Cache(None)

    def plain(self, indices: Sequence[int]) -> Iterator[Batch]:
        """The images without augmentation, in batches that hold no more than training's."""
        keys = _in_pieces([(index, PLAIN) for index in indices], 2 * self._settings.batch_size)
        for features, labels in self._batches(keys, cached=True):
            # Only the steps of training decode in mixed precision.
            yield tuple(x.float() if x.dtype == torch.bfloat16 else x for x in features), labels

    def stream(self, drawn: Iterable[Sequence[int]], rng: np.random.Generator) -> Iterator[Batch]:
        """Yield an augmented batch for each list of images."""
        low, high = (0, self._limit) if self._limit else (1, 2**62)
        keys = [[(index, int(rng.integers(low, high))) for index in indices] for indices in drawn]
        return self._batches(keys, cached=bool(self._limit))

    def augmented(self, indices: Sequence[int], rng: np.random.Generator) -> Batch:
        return next(self.stream([indices], rng))

    def _together(self, *, cached: bool) -> int:
        """How many images pass through augmentation and the frozen stage at once.

        Rounding depends on that number, so it never varies: a piece that is short is filled up.
        A CPU would lose more by that than it gains, where the cache leaves odd images to encode.
        """
        alone = self._alone or (cached and self._device.type == "cpu")
        return 1 if alone else self._settings.batch_size

    def _batches(self, batches: Sequence[Sequence[Key]], *, cached: bool) -> Iterator[Batch]:
        jobs = (self._reading(keys, cached) for keys in batches)
        workers = self.workers if len(batches) > 1 else 0
        for keys, pieces in zip(batches, prefetched(jobs, workers), strict=True):
            features, labels = self._encoded(keys, pieces, cached)
            note_progress()
            yield features, labels.long()

    def _reading(self, keys: Sequence[Key], cached: bool) -> Callable[[], list[Crops]]:
        """Return the job that reads what the cache lacks of a batch."""
        size = self._together(cached=cached)
        missing = [key for key in dict.fromkeys(keys) if key not in self._cache.entries]
        pieces = [piece + piece[-1:] * (size - len(piece)) for piece in _in_pieces(missing, size)]
        return lambda: [self._cropper.read(piece) for piece in pieces]

    def _encoded(self, keys: Sequence[Key], pieces: Sequence[Crops], cached: bool) -> Batch:
        if not cached and len(pieces) == 1 and pieces[0].keys == keys:
            return self._encode(pieces[0])
        found = {key: entry for key in keys if (entry := self._cache.entries.get(key))}
        for piece in pieces:
            # An earlier batch may have filled the cache while this one was being read.
            if not found.keys() >= set(piece.keys):
                features, labels = self._encode(piece)
                for row, key in enumerate(piece.keys):
                    found[key] = tuple(x[row : row + 1] for x in features), labels[row]
                    if cached:
                        self._keep(key, found[key])
        rows, each = zip(*(found[key] for key in keys), strict=True)
        return tuple(torch.cat(level) for level in zip(*rows, strict=True)), torch.stack(each)

    @torch.no_grad()
    def _encode(self, crops: Crops) -> Batch:
        images, labels = self._cropper.on_device(crops)
        with mixed_precision(self._device, self._mixed):
            return self._network.encode(images), labels

    def _keep(self, key: Key, entry: Batch) -> None:
        (features, label), cache = entry, self._cache
        size, room = sum(x.nbytes for x in (*features, label)), self._settings.cache_megabytes << 20
        all_views = size * len(self.split.samples) * (self._limit or 1)
        worthwhile = key[1] == PLAIN or room >= _WORTHWHILE_SHARE * all_views
        if worthwhile and key not in cache.entries and cache.size + size <= room:
            # Copied, or the row would hold its whole batch in memory.
            cache.entries[key] = tuple(x.clone() for x in features), label.clone()
            cache.size += size


def _in_pieces(keys: list[Key], size: int) -> list[list[Key]]:
    return [keys[start : start + size] for start in range(0, len(keys), size)]
