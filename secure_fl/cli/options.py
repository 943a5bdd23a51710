"""Options that several commands share."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from secure_fl.errors import ConfigError

if TYPE_CHECKING:
    from secure_fl.config.study import StudyConfig


def add_config(parser: argparse.ArgumentParser, *, or_demo: bool = False) -> None:
    parser.add_argument(
        "config",
        nargs="?" if or_demo else None,
        type=Path,
        metavar="CONFIG",
        help="the study's YAML file" + " (default: the demo)" * or_demo,
    )


def add_site(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--site", required=True, metavar="NAME", help="this site's name")


def read_study(args: argparse.Namespace) -> "StudyConfig":
    from secure_fl.config.load import load_config

    return load_config(args.config, args.overrides)


def study_or_demo(args: argparse.Namespace) -> "StudyConfig":
    """Read the study of a command whose CONFIG is optional, and say if its images are made up."""
    from secure_fl.api.arguments import DEMO
    from secure_fl.config.load import load_config

    path, overrides = args.config, list(args.overrides)
    files = [text for text in overrides if "=" not in text and text.endswith((".yaml", ".yml"))]
    if path is None and files:
        # `--set` takes several values, and so has taken a CONFIG that followed it.
        path = Path(files[-1])
        overrides.remove(files[-1])
    config = load_config(path or DEMO, overrides)
    if made_up := [site.name for site in config.sites if site.is_phantom]:
        whose = "All" if len(made_up) == len(config.sites) else f"At {', '.join(made_up)}, the"
        print(f"{whose} images are synthetic phantoms: scores say nothing about real patients.")
    return config


def add_overrides(
    parser: argparse.ArgumentParser,
    text: str = "after CONFIG: change its settings, as in `--set rounds=5 dp.epsilon=8`",
) -> None:
    parser.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help=text,
    )


def add_rehearsal(parser: argparse.ArgumentParser) -> None:
    """Add `--rehearse`, which is short for `--set rehearsal=true`."""
    parser.add_argument(
        "--rehearse",
        action="append_const",
        const="rehearsal=true",
        default=[],
        dest="overrides",
        help="train on generated images: no site's data is read, and no privacy budget spent",
    )


def add_study_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="a folder for the run"
    )
    add_overrides(parser)
    add_rehearsal(parser)
    parser.add_argument(
        "--resume", action="store_true", help="go on from the last stored round in DIR"
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        type=Path,
        metavar="MODEL_DIR",
        help="an exported model, as runs/a/sites/NAME/model",
    )
    add("--out", required=True, type=Path, metavar="DIR", help="where results go")
    add("--overwrite", action="store_true", help="replace results that exist")
    add("--device", default="auto", help="auto (default), cpu, cuda or mps")
    add("--trust-code", action="store_true", help="run code that the model names")


def require_uploaded(config: Path) -> None:
    """In a Ray job, say why a study file is missing from the uploaded folder."""
    if _in_an_upload() and not config.is_absolute() and not config.exists():
        raise ConfigError(
            f"{config} is not in the folder that was uploaded. Check the name, or let it in with "
            f"the line `!/{config.parts[0]}` in .rayignore."
        )


def lasting_folder(config: Path, out: Path) -> Path:
    """In a Ray job, move a relative --out to the home folder, since Ray deletes its upload."""
    require_uploaded(config)
    return Path.home() / out if _in_an_upload() else out


def _in_an_upload() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "working_dir_files" in Path.cwd().parts
