"""Fuzz one parser for a bounded time. Needs `pip install atheris`.

    python -m fuzz.run TARGET [SECONDS]

An input that raises an undocumented error is kept in fuzz/findings/TARGET/, where the tests replay
it. One is kept for each place that raises, and fuzzing goes on. At the end the command exits 1
if anything was found.
"""

import argparse
import multiprocessing
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["secure_fl", "yaml"]):
    from fuzz.targets import TARGETS


def keep(target: str, data: bytes, error: Exception) -> None:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "secure_fl" in f.filename]
    place = frames[-1].name.strip("_<>") if frames else "harness"
    path = Path(__file__).parent / "findings" / target / f"{place}-{type(error).__name__}"
    if not path.exists() or len(data) < path.stat().st_size:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        print(f"FOUND {path}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("seconds", type=int, nargs="?", default=60)
    args = parser.parse_args()
    # libFuzzer ends its process itself, so it gets one of its own.
    with tempfile.TemporaryDirectory(prefix="secure-fl-fuzz-") as scratch:
        process = multiprocessing.Process(
            target=fuzz, args=(args.target, args.seconds, Path(scratch))
        )
        process.start()
        process.join()
        sys.exit(int(process.exitcode != 0 or (Path(scratch) / "found").exists()))


def fuzz(name: str, seconds: int, scratch: Path) -> None:
    corpus, files = scratch / "corpus", scratch / "files"
    corpus.mkdir()
    files.mkdir()
    target = TARGETS[name](files)
    for index, seed in enumerate(target.seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)

    def test(data: bytes) -> None:
        try:
            target(data)
        except Exception as error:
            (scratch / "found").touch()
            keep(name, data, error)

    # An input that hangs or crashes the process is kept too.
    prefix = Path(__file__).parent / "findings" / name
    prefix.mkdir(parents=True, exist_ok=True)
    limits = [f"-max_total_time={seconds}", "-timeout=30", f"-artifact_prefix={prefix}/"]
    atheris.Setup([sys.argv[0], *limits, str(corpus)], test)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
