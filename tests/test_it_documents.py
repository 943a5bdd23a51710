"""The letter to hospital IT and the KubeRay example agree with the code."""

import re
from pathlib import Path

import yaml

from secure_fl.network import limits

ROOT = Path(__file__).parents[1]
LETTER = "\n".join(re.findall(r"^>.*", (ROOT / "docs/operations.md").read_text(), re.MULTILINE))
(RAY,) = re.findall(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)


def test_letter_names_every_method_size_and_host_that_a_site_needs():
    client = (ROOT / "secure_fl/gate/client.py").read_text()
    methods = set(re.findall(r'_request\("([A-Z]+)"', client))
    assert methods == set(re.findall("[A-Z]+", re.findall("the methods (.*?);", LETTER)[0]))
    assert f"requests of {limits.PART_BYTES >> 20} MiB" in LETTER
    assert f"responses of {limits.RESPONSE_BYTES >> 20} MiB" in LETTER
    assert int(re.findall(r"wait (\d+) s", LETTER)[0]) > limits.POLL_SECONDS
    assert "`huggingface.co` and `*.hf.co`" in LETTER
    assert f"Ray {RAY} " in LETTER


def test_kuberay_example_gives_a_site_a_gpu_and_keeps_keys_private():
    spec = yaml.safe_load((ROOT / "docs/kuberay.yaml").read_text())["spec"]
    assert spec["rayVersion"] == RAY
    head, site = (g["template"]["spec"] for g in (spec["headGroupSpec"], *spec["workerGroupSpecs"]))
    assert site["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 1
    for pod in (head, site):
        (container,), (first,) = pod["containers"], pod["initContainers"]
        assert "fsGroup" not in pod["securityContext"]
        owner = "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])
        written = [m["mountPath"] for m in container["volumeMounts"] if not m.get("readOnly")]
        assert first["command"] == ["chown", owner, *written]
        assert {"name": "RAY_USAGE_STATS_ENABLED", "value": "0"} in container["env"]
