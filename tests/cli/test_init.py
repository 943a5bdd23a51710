import numpy as np
import pytest

from secure_fl.cli.main import main
from secure_fl.config.load import load_config
from secure_fl.data.site import load_site
from secure_fl.errors import ConfigError
from tests.data.files import manifest, paired, save, scene, series


def init(target, *data):
    assert main(["init", *map(str, data), "--out", str(target)]) == 0
    config = load_config(target)
    for site in config.sites:
        assert load_site(config, site).train.patients
    return config


def test_folders_and_manifests_become_sites_with_safe_distinct_names(tmp_path):
    listed = manifest(paired(tmp_path / "c"), [(n,) for n in range(6)], "image,label")
    data = paired(tmp_path / "St. Mary's #1"), paired(tmp_path / "x/list"), listed
    config = init(tmp_path / "studies/study.yaml", *data)
    assert config.site_names == ("st-mary-s-1", "list", "list-2")
    assert (config.task, len(config.classes), config.image_size) == ("segmentation", 2, (16, 16))
    assert "*.dcm" in (tmp_path / "studies/.rayignore").read_text()


def test_class_folders_give_the_classes(tmp_path):
    for number in range(6):
        save(tmp_path / "a" / ("no", "yes, severe")[number % 2] / f"{number}.jpg", scene(number)[0])
    config = init(tmp_path / "study.yaml", tmp_path / "a")
    assert (config.task, config.classes) == ("classification", ("no", "yes, severe"))


def test_ct_series_give_a_3d_study_with_a_window_and_a_label_map(tmp_path):
    for number in range(3):
        image, mask = scene(number, (30, 34, 4))
        mask[0, 0, 0] = 2
        series(tmp_path / f"a/images/{number}", image, Modality="CT")
        save(tmp_path / f"a/labels/{number}.nii", mask * np.uint8(100))
    config = init(tmp_path / "study.yaml", tmp_path / "a")
    assert (config.image_size, config.model.backbone) == ((32, 32, 16), "unet")
    assert config.preprocessing.window == (-1000, 1000)
    assert config.sites[0].label_map == {0: "background", 100: "class-1", 200: "class-2"}


def test_large_volumes_are_trained_in_patches(tmp_path):
    paired(tmp_path / "a", 3, (200, 200, 48), ".nii")
    preprocessing = init(tmp_path / "study.yaml", tmp_path / "a").preprocessing
    assert (preprocessing.fit, preprocessing.spacing) == ("patches", (0.7, 0.9, 3.0))


def test_two_sites_are_not_made_visible_to_each_other_unasked(tmp_path):
    with pytest.raises(ConfigError, match="allow_peer_visibility"):
        init(tmp_path / "study.yaml", paired(tmp_path / "a"), paired(tmp_path / "b"))


def test_nothing_is_overwritten_and_unusable_data_exits_2(tmp_path, capsys):
    def run(*data):
        return main(["init", *map(str, data), "--out", str(tmp_path / "study.yaml")])

    assert run(tmp_path / "absent") == 2
    assert run(paired(tmp_path / "a"), paired(tmp_path / "b", 3, (4, 4, 4), ".nii")) == 2
    assert "a is 2D segmentation, b is 3D segmentation" in capsys.readouterr().err
    (tmp_path / ".rayignore").write_text("mine")
    assert run(tmp_path / "a") == 0
    (tmp_path / "study.yaml").write_text("edited")
    assert run(tmp_path / "a") == 2
    assert [(tmp_path / n).read_text() for n in ("study.yaml", ".rayignore")] == ["edited", "mine"]
