"""Installs the bundle that holds this file into a new Python environment. It uses no network."""

# `scripts/bundle` copies this file into each bundle as install.py. It must start under an old
# Python too, so that it can say which one the bundle needs.

import argparse
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import venv
from pathlib import Path

SUMS, TARGET = "SHA256SUMS", "target.json"
WEIGHTS = "share/secure-fl"
"""`secure_fl.models.hub` looks for the folder `weights` here, in its own environment."""


def this_machine():
    return {
        "python": "{}.{}".format(*sys.version_info),
        "system": f"{platform.system()} on {platform.machine()}",
        "libc": " ".join(platform.libc_ver()),
    }


def sha256(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_fitting_machine(built):
    here = this_machine()
    if built["system"] != here["system"]:
        sys.exit(
            f"This bundle is for {built['system']}, and this machine is {here['system']}. "
            "Build the bundle on a machine like this one."
        )
    if built["python"] != here["python"]:
        sys.exit(
            f"This bundle is for Python {built['python']}, and this is Python {here['python']}. "
            f"Run python{built['python']}, or build the bundle with the server's Python release."
        )


def verified_files(bundle):
    """Return the names of the files that the bundle lists, once every one has its hash."""
    lines = [line.partition("  ") for line in (bundle / SUMS).read_text().splitlines()]
    damaged = [
        name
        for digest, _, name in lines
        if not (bundle / name).is_file() or sha256(bundle / name) != digest
    ]
    names = [name for _, _, name in lines]
    # The list ends with this name, so without it the list itself was cut short.
    if damaged or "requirements.txt" not in names:
        listed = ", ".join(damaged) or SUMS
        sys.exit(f"Missing or changed in {bundle}: {listed}. Copy the bundle again.")
    return names


def install(bundle, names, env, compiled):
    """Return whether pip succeeded. No setting of this machine may send pip to an index."""
    venv.create(env, symlinks=True)
    (pip,) = (name for name in names if name.startswith("wheels/pip-"))
    command = [env / "bin/python", "-I", bundle / pip / "pip", "--isolated", "--quiet", "install"]
    command += ["--no-index", "--find-links", bundle / "wheels", "--disable-pip-version-check"]
    command += ["--no-deps", "--require-hashes", "--requirement", bundle / "requirements.txt"]
    command += ["--no-cache-dir", "--compile" if compiled else "--no-compile"]
    if subprocess.call(command, env={**os.environ, "PIP_CONFIG_FILE": os.devnull}):
        return False
    for name in (name for name in names if name.startswith("weights/")):
        (env / WEIGHTS / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(bundle / name, env / WEIGHTS / name)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--no-compile", action="store_true", help="install faster, and let Python compile later"
    )
    args = parser.parse_args()
    bundle, env = Path(__file__).resolve().parent, args.env.absolute()
    if env.exists() and (not env.is_dir() or any(env.iterdir())):
        parser.error(f"{env} is not empty, and is kept as it is. Name a new folder.")
    built = json.loads((bundle / TARGET).read_text())
    require_fitting_machine(built)
    names = verified_files(bundle)
    print(f"All files match {SUMS}, whose own SHA-256 is {sha256(bundle / SUMS)}.", flush=True)
    env.mkdir(parents=True, exist_ok=True)
    done = False
    try:
        done = install(bundle, names, env, not args.no_compile)
    finally:
        # The folder is left empty, so that the same command can run again.
        for path in () if done else list(env.iterdir()):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    if not done:
        sys.exit(
            "pip failed, and nothing was installed. If it found no fitting wheel, build the bundle "
            f"on an older Linux: it was built with {built['libc']}, and this machine has "
            f"{this_machine()['libc']}."
        )
    print(f"Installed. The command is {env / 'bin/secure-fl'}.")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"{error}. Nothing was installed. Check the copy, the permissions and free space.")
