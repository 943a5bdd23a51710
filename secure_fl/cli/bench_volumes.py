"""`secure-fl bench loading` and `secure-fl bench inference`."""

import argparse
import json


def register(subjects: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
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
    loading.set_defaults(run=_loading)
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
    inference.set_defaults(run=_inference)
    for subject in (loading, inference):
        subject.add_argument(
            "--shape",
            type=int,
            nargs=3,
            default=[512, 512, 200],
            metavar="N",
            help="voxels along each axis (default: 512 512 200)",
        )
        subject.add_argument("--json", action="store_true", help="print one JSON object")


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
