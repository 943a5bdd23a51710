"""Measure speed, traffic and memory on this machine, on synthetic data."""

import argparse
import json
from typing import TYPE_CHECKING

from secure_fl.errors import InputError

if TYPE_CHECKING:
    from secure_fl.lab.benchmarks.crypto import CostRow

SCALE_CASES = ("6-sites", "60-sites", "large-update", "paper-model", "100-rounds")
TRAINING_CASES = ("512-unet", "512-resnet18", "ct", "ct-resampled")
_LINE = "{:>11} {:>6}  {:<9} {:>6} {:>6} {:>8} {:>8} {:>8} {:>8} {:>7} {:>8}"
_HEADINGS = "parameters cohort method up down encrypt add decrypt outside peak_MB error"


def add_options(parser: argparse.ArgumentParser) -> None:
    subjects = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for add in (_add_sums, _add_scale, _add_link, _add_volumes, _add_training):
        add(subjects)
    for subject in subjects.choices.values():
        subject.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    return int(args.measure(args))


def _add_sums(subjects: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    crypto = subjects.add_parser(
        "crypto",
        help="bytes, CPU time, memory and error, beside CKKS and float32",
        description="One secure sum, beside TenSEAL's CKKS with NVIDIA FLARE's parameters and "
        "plain float32. The defaults take about two minutes and 4 GB, most of it for CKKS.",
    )
    crypto.add_argument(
        "--parameters",
        type=int,
        nargs="+",
        metavar="N",
        help="sizes of the update (default: 100000 1000000 10000000)",
    )
    crypto.add_argument(
        "--cohorts", type=int, nargs="+", metavar="N", help="sizes of the cohort (default: 3 8)"
    )
    crypto.set_defaults(measure=_crypto)

    aggregator = subjects.add_parser(
        "aggregator",
        help="the aggregator's peak memory with a large update",
        description="Six sites in two cohorts upload to an aggregator in a process of its own.",
    )
    aggregator.add_argument(
        "--parameters",
        type=int,
        default=25_000_000,
        metavar="N",
        help="size of the update (default: %(default)s)",
    )
    aggregator.set_defaults(measure=_aggregator)


def _crypto(args: argparse.Namespace) -> int:
    from secure_fl.lab.benchmarks.crypto import COHORTS, PARAMETERS, bench_crypto

    sizes = args.parameters or PARAMETERS, args.cohorts or COHORTS
    if args.json:
        print(json.dumps(bench_crypto(*sizes).as_dict()))
        return 0
    print("Up and down: bytes a parameter. Times: CPU seconds for one site's share, one thread.")
    print("Outside: decrypting at a site of another cohort.\n")
    print(_LINE.format(*_HEADINGS.split()).replace("_", " "), flush=True)
    report = bench_crypto(*sizes, on_row=_print_row)
    parameters, cohort = report.headline
    print(
        f"\nWith {parameters:,} parameters and a cohort of {cohort}: "
        f"{report.upload_bytes_per_parameter:.2f} bytes a parameter up, "
        f"and CKKS takes {report.cpu_ratio_vs_ckks:.1f} times the CPU."
    )
    return 0


def _print_row(row: "CostRow") -> None:
    sizes = (f"{size / row.parameters:.2f}" for size in (row.upload_bytes, row.download_bytes))
    seconds = row.encrypt_seconds, row.add_seconds, row.decrypt_seconds, row.decrypt_outside_seconds
    times = (f"{each:.4f}" for each in seconds)
    rest = f"{row.peak_memory_bytes / 1e6:.0f}", f"{row.max_error:.1e}"
    case = f"{row.parameters:,}", row.cohort, row.method
    print(_LINE.format(*case, *sizes, *times, *rest), flush=True)


def _aggregator(args: argparse.Namespace) -> int:
    from secure_fl.lab.benchmarks.crypto import bench_aggregator

    result = bench_aggregator(args.parameters)
    print(
        json.dumps(result)
        if args.json
        else f"{result['sites']} sites sent {result['parameters']:,} parameters each. "
        f"The aggregator's process peaked at {result['peak_memory_bytes'] / 1e6:.0f} MB, "
        f"{result['ratio']:.2f} times its {result['sum_bytes'] / 1e6:.0f} MB of sums."
    )
    return 0


def _add_scale(subjects: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subjects.add_parser(
        "scale",
        help="time, traffic and memory of whole simulations on Ray",
        description="Run an encrypted simulation on Ray, on synthetic images, and measure it. "
        "Each takes a few minutes on two cores. `paper-model` uses no Ray, and needs SAM, 13 GB of "
        "memory and 35 GB in the temporary folder.",
    )
    parser.add_argument("case", choices=SCALE_CASES, help="the study to run")
    parser.set_defaults(measure=_scale)
    network = subjects.add_parser(
        "network",
        help="the CPU time and memory that `coordinate` and `join` add",
        description="Run three sites with 25 million parameters over TLS on loopback, and again "
        "in one process. It takes over five CPU-minutes.",
    )
    network.set_defaults(measure=_network)


def _scale(args: argparse.Namespace) -> int:
    from secure_fl.actors.engines import simulate_study
    from secure_fl.lab.benchmarks.scale import CASES

    return _show(CASES[args.case](simulate_study), args.json)


def _network(args: argparse.Namespace) -> int:
    from secure_fl.lab.benchmarks.network import bench_network
    from secure_fl.operations.local import deploy

    return _show(bench_network(deploy), args.json)


def _add_link(subjects: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subjects.add_parser(
        "link",
        help="the speed of transfers over a long link, and the requests that a sum takes",
        description="One site sends and fetches an update over TLS, through a relay on loopback "
        "that delays it. A usual sum has an update of 0.2 MB. The defaults take 20 seconds.",
    )
    for name, default, text in (
        ("megabytes", 63, "the size of the update"),
        ("milliseconds", 100, "the link's round trip"),
        ("megabits", 100, "what the link carries in a second"),
    ):
        text += " (default: %(default)s)"
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=text)
    parser.set_defaults(measure=_link)


def _link(args: argparse.Namespace) -> int:
    if not 1 <= args.megabytes <= 1000 or args.megabits < 1 or args.milliseconds < 0:
        raise InputError("give --megabytes from 1 to 1000, --megabits from 1, and no negative time")
    from secure_fl.lab.benchmarks.link import bench_link

    return _show(bench_link(args.megabytes, args.milliseconds, args.megabits), args.json)


def _show(figures: dict[str, float], as_json: bool) -> int:
    if as_json:
        print(json.dumps(figures))
    else:
        for name, value in figures.items():
            print(f"{name:<28}{round(value, 2):>14,}")
    return 0


def _add_volumes(subjects: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    loading = subjects.add_parser(
        "loading",
        help="the time to load CT volumes, and again from the cache, beside MONAI",
        description="Made-up volumes, resampled to 1.5 mm, on one thread. The defaults take about "
        "three minutes, and 2 GB of temporary files.",
    )
    loading.add_argument(
        "--volumes", type=int, default=20, metavar="N", help="how many (default: 20)"
    )
    loading.add_argument(
        "--classes", type=int, default=14, metavar="N", help="in each mask (default: 14)"
    )
    loading.set_defaults(measure=_loading)
    inference = subjects.add_parser(
        "inference",
        help="the memory of predicting and scoring a CT, by its number of classes",
        description="A network of one layer, on one thread. The defaults take about seven minutes.",
    )
    inference.add_argument(
        "--classes",
        type=int,
        nargs="+",
        default=[2, 30, 104],
        metavar="N",
        help="numbers of classes to try (default: 2 30 104)",
    )
    inference.set_defaults(measure=_inference)
    for subject in (loading, inference):
        subject.add_argument(
            "--shape",
            type=int,
            nargs=3,
            default=[512, 512, 200],
            metavar="N",
            help="voxels along each axis (default: 512 512 200)",
        )


def _loading(args: argparse.Namespace) -> int:
    from secure_fl.lab.benchmarks.volumes import bench_loading

    found = bench_loading(args.volumes, args.classes, tuple(args.shape))
    lines = (
        "First start:  {first_start_seconds:.1f} CPU s. That is {seconds_a_volume:.2f} a volume, "
        "{first_start_ratio_vs_monai:.2f} times MONAI's {monai_seconds_a_volume:.2f}.\n"
        "Second start: {second_start_seconds:.3f} CPU s, {second_start_speedup:.0f} times faster.\n"
        "Peak memory:  {peak:.0f} MB, {memory_ratio_for_ten_times:.2f} times that for a tenth of "
        "the volumes; {again:.0f} MB at the second start.\n"
        "Cache:        {cache:.0f} MB a volume."
    )
    sizes = ("peak_bytes", "second_start_peak_bytes", "cache_bytes_a_volume")
    peak, again, cache = (found[name] / 1e6 for name in sizes)
    text = lines.format(**found, peak=peak, again=again, cache=cache)
    print(json.dumps(found) if args.json else text)
    return 0


def _inference(args: argparse.Namespace) -> int:
    from secure_fl.lab.benchmarks.volumes import bench_inference

    found = bench_inference(args.classes, tuple(args.shape))
    if args.json:
        print(json.dumps(found))
        return 0
    print("classes  peak MB  ratio  predict, CPU s  score, CPU s   Dice")
    for classes, own in found.items():
        print(
            f"{classes:>7} {own['peak_bytes'] / 1e6:>8.0f} {own['memory_ratio']:>6.2f} "
            f"{own['predict_seconds']:>15.1f} {own['score_seconds']:>13.1f} {own['dice']:>6.3f}"
        )
    return 0


def _add_training(subjects: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subjects.add_parser(
        "training",
        help="images a second, beside a plain MONAI loop",
        description="Train on made-up images of 512 x 512 pixels, or on 96-cubed patches of CT "
        "volumes. On a CPU the rates are for a CPU second on one thread, and a case takes up to "
        "three minutes. On a GPU they are wall time: give --steps 100 or more.",
    )
    parser.add_argument("case", choices=TRAINING_CASES, help="what to train")
    parser.add_argument(
        "--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: auto"
    )
    parser.add_argument(
        "--steps", type=int, default=4, metavar="N", help="steps a round (default: 4)"
    )
    parser.add_argument(
        "--repeats", type=int, default=3, metavar="N", help="rounds to time (default: 3)"
    )
    parser.set_defaults(measure=_training)


def _training(args: argparse.Namespace) -> int:
    if min(args.steps, args.repeats) < 1:
        raise InputError("--steps, --repeats: give 1 or more")
    from secure_fl.jobs.device import choose_device
    from secure_fl.lab.benchmarks.training import bench_training

    device = choose_device(args.device)
    found = bench_training(args.case, device, args.steps, args.repeats)
    line = (
        "{images_a_second:.2f} images a second on `{device}`, {ratio:.2f} times MONAI's "
        "{monai_images_a_second:.2f}."
    )
    print(
        json.dumps(found | {"device": device}) if args.json else line.format(**found, device=device)
    )
    return 0
