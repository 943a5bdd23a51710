"""What a DP step costs beside a plain one: `python -m secure_fl.lab.benchmarks.dp_step`."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from secure_fl.config.study import StudyConfig
from secure_fl.data.site import load_site
from secure_fl.models.build import build_network
from secure_fl.models.network import Features
from secure_fl.tasks.table import task_of
from secure_fl.training.optimiser import Optimiser
from secure_fl.training.private import trial_privacy

_STEPS = 4
_USUAL = ["resnet18", "resnet18+pyramid", "unet", "segresnet"]


def step_seconds(config: StudyConfig, repeats: int) -> tuple[float, float]:
    """Median CPU seconds of a plain and of a DP step over the same images.

    Both get frozen features from a cache, which leaves DP the least to hide behind. DP's time
    includes sampling, noise, the ledger and the accountant. `config` must sample at a rate of 1.
    """
    site = config.sites[0]
    data = load_site(config, site)
    network, task = build_network(config), task_of(config, site)
    optimiser = Optimiser(network, config.training, config.rounds).torch
    samples = list(data.train.samples)
    with torch.no_grad():
        features = network.eval().encode(torch.stack([torch.tensor(s.image) for s in samples]))
    labels = torch.stack([torch.tensor(s.label) for s in samples]).long()
    images = [i for own in data.train.patients for i in own]

    def fetch(positions: Sequence[int]) -> tuple[Features, Tensor]:
        return tuple(level[list(positions)] for level in features), labels[list(positions)]

    def plain() -> None:
        network.train()
        for _ in range(_STEPS):
            for start in range(0, len(images), config.training.batch_size):
                inputs, targets = fetch(images[start : start + config.training.batch_size])
                (task.losses(network.decode(inputs), targets).sum() / len(images)).backward()
            optimiser.step()
            optimiser.zero_grad()

    with ExitStack() as stack:
        privacy = trial_privacy(config, site, data, stack)
        if privacy is None:
            raise ValueError("The benchmark needs a configuration with `dp`")
        privacy.bind(network, task.losses)
        rounds = iter(range(1, repeats + 1))
        pairs = [
            (_seconds(plain), _seconds(lambda: privacy.train_round(next(rounds), optimiser, fetch)))
            for _ in range(repeats)
        ]
    without, under = (statistics.median(times) / _STEPS for times in zip(*pairs, strict=True))
    return without, under


def _seconds(work: Callable[[], None]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def _study(model: str, size: int, patients: int, repeats: int) -> StudyConfig:
    backbone, _, decoder = model.partition("+")
    return StudyConfig.model_validate(
        {
            "classes": ["background", "organ"],
            "image_size": [size, size],
            "model": {"backbone": backbone, "decoder": decoder or None},
            "sites": [{"name": "site", "data": f"phantom:1:{patients}"}],
            "rounds": repeats,
            "dp": {"epsilon": 8, "sample_rate": 1, "steps": _STEPS, "images_per_patient": 1000},
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="*", default=_USUAL, help="or backbone+decoder")
    parser.add_argument("--size", type=int, default=96, help="height and width of the images")
    parser.add_argument("--patients", type=int, default=34, help="70%% of them train")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print("| Backbone | Plain step, CPU ms | DP step, CPU ms | Ratio |\n|---|---|---|---|")
    for backbone in args.backbones:
        config = _study(backbone, args.size, args.patients, args.repeats)
        plain, private = step_seconds(config, args.repeats)
        print(f"| {backbone} | {plain * 1e3:.0f} | {private * 1e3:.0f} | {private / plain:.2f} |")


if __name__ == "__main__":
    main()
