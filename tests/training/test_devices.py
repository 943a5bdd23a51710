"""Training on a pretend GPU. Nothing here runs on a real one."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import secure_fl
from secure_fl.data.site import load_site
from secure_fl.errors import SecureFLError
from secure_fl.jobs.device import choose_device
from secure_fl.models import resnet
from secure_fl.models.build import build_network
from secure_fl.simulation.in_process import InProcess
from secure_fl.training.learner import Learner
from secure_fl.training.views import Views
from tests.federation.harness import DriverKilled, QuickLearner, Rig, once
from tests.models.studies import TINY_MONAI, save_monai, save_transformer, save_whole_sam
from tests.pretend_gpu import pretend_gpu
from tests.studies import TINY_UNET, tiny_study

FRESH = {"views": None, "gamma": 0.5}
DP = {"epsilon": 8, "steps": 1, "sample_rate": 1}
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update"
FAULT = "CUDA error: an illegal memory access was encountered"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    state = resnet._resnet().state_dict()
    used = {name: t for name, t in state.items() if not name.startswith(("layer4", "fc"))}
    save_file(used, folder / "resnet18.safetensors")
    save_monai("unet", folder / "unet.safetensors", out_channels=2)
    for name in ("dinov2", "sam"):
        save_transformer(name, folder / name)
    save_whole_sam(folder / "whole")
    h_sam = {"adapter": "lora", "decoder": "h_sam"}
    return {
        "h_sam": {"backbone": "sam", "weights": str(folder / "whole"), **h_sam},
        "resnet18": {"weights": str(folder / "resnet18.safetensors")},
        "unet": {
            "backbone": "unet",
            "weights": str(folder / "unet.safetensors"),
            "arguments": TINY_MONAI["unet"],
        },
        "segresnet": {"backbone": "segresnet", "width": 2},
        **{name: {"backbone": name, "weights": str(folder / name)} for name in ("dinov2", "sam")},
    }


def learner_on(device, config):
    return Learner(config, config.sites[0], load_site(config, config.sites[0]), device=device)


def exported(rig, site="site-a"):
    (path,) = (rig.site(site) / "model").rglob("*.safetensors")
    return torch.cat([tensor.flatten().float() for tensor in load_file(path).values()])


def test_the_pretend_gpu_refuses_what_a_real_one_would_and_counts_its_waits():
    with pretend_gpu() as gpu:
        there = torch.ones(2).to("cuda", non_blocking=True) * torch.tensor(2.0)
        assert (there.device.type, gpu.waits) == ("cuda", [])
        with pytest.raises(RuntimeError, match="both"):
            there + torch.ones(2)
        with pytest.raises(TypeError):
            there.numpy()
        there.new_tensor([1]).cpu(), torch.ones(2).cuda(), float(there.sum())
        assert gpu.waits == ["new_tensor", "cpu", "cuda", "__float__"]


@pytest.mark.parametrize("backbone", ["resnet18", "unet", "segresnet", "dinov2", "h_sam"])
def test_a_step_of_16_fresh_images_takes_one_encoder_call_and_no_wait(models, backbone):
    training = {"steps": 2, "batch_size": 16, "augmentation": FRESH}
    config = tiny_study(1, patients=24, channels=3, model=models[backbone], training=training)
    with pretend_gpu(bfloat16=False) as gpu:
        learner, sizes = learner_on("cuda", config), []
        encode = learner.network.encode
        learner.network.encode = lambda images: sizes.append(len(images)) or encode(images)
        gpu.waits.clear()
        assert np.isfinite(learner.trainer.fit(1))
        # The round's one wait is for its mean loss.
        assert (sizes, gpu.waits) == ([16, 16], ["__float__"])
        assert learner.merge(1, []).validation_loss > 0


@pytest.mark.parametrize(
    ("native", "wanted", "expected"),
    [(True, True, torch.bfloat16), (False, True, torch.float32), (True, False, torch.float32)],
)
def test_bfloat16_is_used_where_it_is_native_and_wanted(models, native, wanted, expected):
    training = {"steps": 1, "mixed_precision": wanted}
    config = tiny_study(1, channels=3, model=models["unet"], training=training)
    with pretend_gpu(bfloat16=native):
        learner, found = learner_on("cuda", config), []
        for layer in (learner.network.ladder.downs[0], learner.network.head):
            layer.register_forward_hook(lambda _, __, output: found.append(output.dtype))
        learner.trainer.fit(1)
    assert found == [expected] * 2


def test_on_a_gpu_the_cache_changes_neither_the_result_nor_the_size_of_an_encoder_call(models):
    def trained(megabytes):
        training = {"steps": 4, "augmentation": {"views": 2}, "cache_megabytes": megabytes}
        learner = learner_on(
            "cuda", tiny_study(1, channels=3, model=models["unet"], training=training)
        )
        encode, sizes = learner.network.encode, []
        learner.network.encode = lambda images: sizes.append(len(images)) or encode(images)
        updates = [learner.train(round_).update.weights.tobytes() for round_ in (1, 2)]
        return updates, sizes

    with pretend_gpu():
        (with_it, few), (without, many) = trained(256), trained(0)
    assert with_it == without
    assert (set(few + many), len(few) < len(many)) == ({4}, True)


@pytest.mark.parametrize("backbone", ["resnet18", "unet", "sam"])
def test_frozen_weights_are_shared_on_each_device_and_never_moved(models, backbone):
    config = tiny_study(1, channels=3, model=models[backbone])
    with pretend_gpu():
        networks = [build_network(config, device=name) for name in ("cpu", "cuda", "cuda", "cpu")]
        places = [{t.device.type for t in each.state_dict().values()} for each in networks]
    assert places == [{"cpu"}, {"cuda"}, {"cuda"}, {"cpu"}]
    for first, second in zip(networks[1].parameters(), networks[2].parameters(), strict=True):
        assert (first is second) != first.requires_grad


def test_a_cpu_site_and_gpu_sites_in_one_process_end_as_on_cpus_alone(models, tmp_path):
    def run(name, **at):
        training = {"steps": 2, "augmentation": FRESH}
        settings = {"model": models["unet"], "training": training, "global_model": True}
        rig = Rig(tmp_path / name, learners=None)
        rig.simulate(tiny_study(channels=3, rounds=1, **settings, **at))
        return [exported(rig, site) for site in ("site-a", "site-b")]

    expected = run("cpu")
    with pretend_gpu(bfloat16=False):
        found = run("mixed", at={1: {"resources": {"device": "cpu"}}})
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


STUDIES = {
    "version 2": ("resnet18", {"version": 2, "channels": 3}),
    "classes under DP": ("dinov2", {"task": "classification", "channels": 3, "dp": DP}),
    "masks under DP": ("segresnet", {"dp": DP}),
    "patches in 3D": (None, {"image_size": [8, 8, 8], "preprocessing": {"fit": "patches"}}),
}


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_on_a_gpu_resumes_and_exports_a_model_that_runs_anywhere(models, tmp_path, name):
    backbone, settings = STUDIES[name]
    model = models.get(backbone, TINY_UNET)
    config = tiny_study(1, model=model, resources={"device": "cuda"}, **settings)
    with pretend_gpu():
        with pytest.raises(DriverKilled):
            Rig(tmp_path, once("kills_driver", "contribute", 2), None).simulate(config)
        rig = Rig(tmp_path, learners=None)
        rig.simulate(config, resume=True)
        on_gpu = secure_fl.load_model(rig.site("site-a") / "model").network
        images = torch.rand(1, config.input_channels, *config.image_size)
        logits = on_gpu(images.cuda()).cpu()
    trained = secure_fl.load_model(rig.site("site-a") / "model", "cpu").network
    torch.testing.assert_close(trained(images), logits)
    assert not torch.equal(trained.head.weight, build_network(config).head.weight)


@pytest.fixture(params=[False, True], ids=["old driver", "old GPU"])
def unusable_gpu(request, monkeypatch):
    """With an old driver CUDA is not available. With an old GPU it is, and no kernel runs."""
    ones = torch.ones

    def failing(*args, device=None, **kwargs):
        if device == "cuda":
            raise RuntimeError(TOO_OLD)
        return ones(*args, device=device, **kwargs)

    monkeypatch.setattr(torch, "ones", failing)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param)


def test_a_gpu_that_cannot_be_used_is_named_with_its_cause(unusable_gpu):
    said = []
    assert choose_device("cpu", said.append) == choose_device("auto", said.append) == "cpu"
    assert ["too old (found version 12040)). Update the" in text for text in said] == [True]
    with pytest.raises(SecureFLError, match="too old"):
        choose_device("cuda")


@pytest.mark.parametrize("unusable_gpu", [False], indirect=True)
def test_check_and_the_sites_log_say_why_auto_took_the_cpu(unusable_gpu, tmp_path):
    config, rig = tiny_study(1, rounds=1), Rig(tmp_path)
    assert "too old" in " ".join(secure_fl.check(config).study_warnings)
    rig.simulate(config)
    assert "training on the CPU" in (rig.site("site-a") / "site.log").read_text()
    assert rig.notices.count("site-a trains on the CPU, although its machine has a GPU") == 1


def test_a_cpu_build_beside_a_gpu_is_named_unless_the_gpu_is_hidden(tmp_path, monkeypatch):
    said, program = [], tmp_path / "nvidia-smi"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (choose_device("auto", said.append), said) == ("cpu", [])
    program.write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'\n")
    program.chmod(0o700)
    assert choose_device("auto", said.append) == "cpu"
    with pytest.raises(SecureFLError, match="built without CUDA"):
        choose_device("cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    choose_device("auto", said.append)
    assert ["built without CUDA" in text for text in said] == [True]


@pytest.mark.parametrize("fresh", [True, False], ids=["new process", "same process"])
def test_a_cuda_fault_never_moves_a_site_to_the_cpu(tmp_path, monkeypatch, fresh):
    """As with real CUDA, every later call fails too, until the process is replaced."""
    devices, spoilt, ones, restart = [], [], torch.ones, InProcess.restart

    def probe(*args, device=None, **kwargs):
        if device == "cuda" and spoilt:
            raise RuntimeError(FAULT)
        return ones(*args, device=device, **kwargs)

    class Struck(QuickLearner):
        def __init__(self, *args, device, **kwargs):
            devices.append(device)
            super().__init__(*args, device=device, **kwargs)

        def train(self, round_):
            if round_ == 2 and len(devices) == 1:
                spoilt.append(True)
                raise RuntimeError(FAULT)
            return super().train(round_)

    monkeypatch.setattr(torch, "ones", probe)
    if fresh:
        monkeypatch.setattr(InProcess, "restart", lambda *args: spoilt.clear() or restart(*args))
    rig, config = Rig(tmp_path, learners=Struck), tiny_study(1, rounds=2)
    with pretend_gpu(bfloat16=False):
        if not fresh:
            with pytest.raises(SecureFLError, match=r"fault on its GPU.*--resume"):
                rig.simulate(config)
            spoilt.clear()
        assert rig.simulate(config, resume=not fresh).rounds_completed == 2
    assert devices == ["cuda", "cuda"]
    assert "driver" not in rig.notices + (rig.site("site-a") / "site.log").read_text()


@pytest.mark.parametrize(("device", "plain"), [("cuda", {4}), ("cpu", {1})])
def test_on_a_gpu_only_the_sites_under_dp_encode_each_image_alone(models, device, plain):
    training = {"steps": 1, "augmentation": FRESH}
    config = tiny_study(3, channels=3, model=models["unet"], training=training, at={1: {"dp": DP}})

    def sizes(site):
        network, found = build_network(config, device=device), set()
        network.encode = lambda images: found.add(len(images)) or (images,)
        views = Views(load_site(config, site).train, network, config, b"", 0, site.name)
        views.augmented([0, 1, 2, 3], np.random.default_rng(0))
        return found

    with pretend_gpu():
        assert [sizes(site) for site in config.sites] == [plain, {1}, plain]
