"""Store three finished runs of this release, on generated images, for later releases to open.

    python -m tests.releases.keep

`run` is a simulation, `deployed` is from `coordinate` and `join`, and `invited` is from `serve`.
Their identities are made for the purpose, and protect nothing.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import secure_fl
from tests.releases.keep_homes import join_by_invitation
from tests.studies import TINY_UNET

KEPT_OUTPUTS = 512
STUDY = f"""\
classes: [background, organ]
image_size: [16, 16]
channels: 1
model: {json.dumps(TINY_UNET)}
sites:
  - {{name: site-a, data: "phantom:1:24"}}
  - {{name: site-b, data: "phantom:2:24"}}
  - {{name: site-c, data: "phantom:3:24"}}
rounds: 2
dp: {{epsilon: 8, delta: 1.0e-5}}
engine: in_process
"""

DEPLOYED = f"""\
classes: [background, organ]
image_size: [16, 16]
channels: 1
model: {json.dumps(TINY_UNET)}
training: {{steps: 2}}
sites:
  - {{name: site-a, data: "phantom:1:24", dp: {{epsilon: 8, steps: 2}}}}
  - {{name: site-b, data: "phantom:2:24"}}
  - {{name: site-c, data: "phantom:3:24"}}
rounds: 2
global_model: true
screening: none
"""


def run_folder(deployed, site):
    (folder,) = (deployed / "homes" / site / "runs").iterdir()
    return folder


def outputs(model_folder, scan):
    """What the stored model makes of the stored image, before any threshold."""
    import torch

    model = secure_fl.load_model(model_folder, "cpu")
    with torch.no_grad():
        image = torch.as_tensor(model.preprocess(scan))
        return model.network(image[None]).flatten().tolist()


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def deploy(folder, scan):
    with tempfile.TemporaryDirectory() as name:
        Path(name, "study.yaml").write_text(DEPLOYED)
        secure_fl.deploy_local(Path(name, "study.yaml"), out=folder)
    secure_fl.plan(folder / "study.yaml", out=folder / "plan")
    (folder / "extracts").mkdir()
    for home in (folder / "homes").iterdir():
        secure_fl.make_extract(run_folder(folder, home.name), folder / "extracts" / home.name)
    models = {name: run_folder(folder, "site-a") / name for name in ("model", "global")}
    results = {name: outputs(model, scan) for name, model in models.items()}
    (folder / "outputs.json").write_text(json.dumps(results))
    shutil.rmtree(folder / "logs")
    for path in folder.glob("tls.*"):
        path.unlink()


def keep(archive):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "study.yaml").write_text(STUDY)
        secure_fl.plan(folder / "study.yaml", out=folder / "plan")
        secure_fl.simulate(folder / "study.yaml", out=folder / "run")
        pixels = np.random.default_rng(0).integers(0, 256, (20, 24), np.uint8)
        Image.fromarray(pixels).save(scan := folder / "scan.png")
        results = outputs(folder / "run/sites/site-a/model", scan)
        (folder / "outputs.json").write_text(json.dumps(results))
        deploy(folder / "deployed", scan)
        run = join_by_invitation(folder / "invited")
        results = {name: outputs(run / name, scan)[:KEPT_OUTPUTS] for name in ("model", "in-house")}
        (folder / "invited/outputs.json").write_text(json.dumps(results))
        # Pictures are large, and a log names this machine's paths.
        for path in [*folder.glob("*/*/**/*.png"), *folder.rglob("site.log")]:
            path.unlink()
        with tarfile.open(archive, "x:xz") as stored:
            stored.add(folder, ".", filter=anonymous)


if __name__ == "__main__":
    keep(Path(__file__).with_name(f"{secure_fl.__version__}.tar.xz"))
