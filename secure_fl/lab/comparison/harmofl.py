"""HarmoFL: FedAvg on images with a common Fourier amplitude, with steps towards flat minima.

Checked against med-air/HarmoFL. Here the amplitude is an exact mean, not a running one.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from secure_fl.lab.comparison.methods import HarmoFl
from secure_fl.lab.comparison.server import Server, mean, mean_over_sites
from secure_fl.lab.comparison.steps import OwnStep
from secure_fl.lab.comparison.trial import Trial, play
from secure_fl.training.augment import crop
from secure_fl.training.learner import Learner
from secure_fl.training.seeds import seeded
from secure_fl.training.views import Batch


class PerturbedStep(OwnStep):
    """Takes each gradient at weights that are moved `radius` uphill."""

    def __init__(self, learner: Learner, radius: float) -> None:
        super().__init__(learner)
        self._radius = radius

    def gradient(self, batch: Batch) -> Tensor:
        loss = super().gradient(batch)
        length = torch.stack([gradient.norm() for _, gradient in self.gradients()]).norm()
        with self.weights_put_back():
            for parameter, gradient in self.gradients():
                parameter.detach().add_(gradient * (self._radius / length.clamp(min=1e-12)))
            super().gradient(batch)
        return loss


def amplitude(image: Tensor) -> Tensor:
    """The Fourier amplitude of each channel of one image."""
    spectrum: Tensor = torch.fft.fftn(image, dim=tuple(range(1, image.ndim)))
    return spectrum.abs()


def harmonised(images: Tensor, target: Tensor, band: float) -> Tensor:
    """Give a batch the amplitude `target` in the lowest share `band` of each axis's frequencies."""
    axes = tuple(range(2, images.ndim))
    spectrum = torch.fft.fftn(images, dim=axes)
    replaced = torch.polar(target.to(images.device), spectrum.angle())
    low = _low_frequencies(images.shape[2:], band).to(images.device)
    result: Tensor = torch.fft.ifftn(torch.where(low, replaced, spectrum), dim=axes).real
    return result.contiguous()


def _low_frequencies(shape: Sequence[int], band: float) -> Tensor:
    along = [torch.fft.fftfreq(n, dtype=torch.float64).abs() <= band / 2 + 1e-9 for n in shape]
    return reduce(torch.logical_and, torch.meshgrid(*along, indexing="ij"))


def _mean_amplitude(learner: Learner) -> Tensor:
    config, samples = learner.config, learner.data.train.samples
    rng = seeded(config, learner.site, 0, "amplitude")
    each = (amplitude(crop(sample, config.image_size, rng)[0]) for sample in samples)
    total = reduce(torch.add, each)
    # A grey image is read with one channel.
    return total.expand(config.input_channels, *config.image_size) / len(samples)


def _harmonise(learner: Learner, target: Tensor, band: float) -> None:
    """Harmonise images inside the network: after augmentation, and in testing too."""
    encode = learner.network.encode
    learner.network.encode = lambda images: encode(harmonised(images, target, band))  # type: ignore[method-assign]
    learner.trainer.views.forget()


def run(trial: Trial, options: HarmoFl) -> None:
    learners = trial.plain_learners()
    amplitudes = {name: _mean_amplitude(learner) for name, learner in learners.items()}
    target = mean_over_sites(trial, amplitudes, options)
    for learner in learners.values():
        _harmonise(learner, target, options.band)
        learner.trainer.step = PerturbedStep(learner, options.alpha)
    play(learners, trial.rounds, Server(trial, learners, mean(options)).exchange)
    trial.score_all(learners)
