"""The files of an ONNX folder."""

from collections.abc import Sequence
from pathlib import Path

from secure_fl.export.carried import SCRIPTS, WITH_ONNX_RUNTIME, carry, libraries
from secure_fl.export.description import Description
from secure_fl.export.onnx_manual import onnx_manual
from secure_fl.export.onnx_network import write_network
from secure_fl.export.onnx_predict import NETWORK, PREPARATION, WEIGHTS_KEY
from secure_fl.models.network import Network

_SCRIPT = '''\
"""Predict with model.onnx: python predict.py IMAGE... --out DIR. README.md has the details."""

import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
sys.path.append(str(FOLDER / "{scripts}" / "{package}.zip"))

from {package}.export.onnx_predict import OnnxModel, main


def load(providers=()):
    """Return the model. `providers` are ONNX Runtime's; the default is the CPU."""
    return OnnxModel(FOLDER, providers)


if __name__ == "__main__":
    sys.exit(main(FOLDER))
'''


def write_onnx(
    network: Network,
    description: Description,
    folder: Path,
    card: str,
    licence: str,
    warnings: Sequence[str],
) -> None:
    """Write all but the licence. Raises `Unfaithful` if ONNX cannot carry the network."""
    package = carry(WITH_ONNX_RUNTIME, description, folder)
    manual = onnx_manual(description, package, warnings)
    preparation = description.model_dump_json(indent=1) + "\n"
    # A network is often copied alone, and must not lose its warnings then.
    metadata = {"readme": manual, "model_card": card, "license": licence}
    metadata |= {"preparation": preparation, WEIGHTS_KEY: description.weights_sha256}
    write_network(network, folder / NETWORK, metadata)
    needed = libraries(WITH_ONNX_RUNTIME)
    files = {
        "README.md": manual,
        "MODEL_CARD.md": card,
        PREPARATION: preparation,
        "predict.py": _SCRIPT.format(scripts=SCRIPTS, package=package),
        "requirements.txt": "".join(f"{name}=={version}\n" for name, version in needed.items()),
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
