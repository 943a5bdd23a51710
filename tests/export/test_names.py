"""Class names stay text in every exported file, and the bundle passes MONAI's checks."""

import csv
import html
import json

import monai
import pytest
from markdown_it import MarkdownIt

from secure_fl.data.site import load_site
from secure_fl.export.predict import load_model
from secure_fl.jobs.finish import export_tested
from secure_fl.models.build import build_network
from tests.data.files import paired
from tests.studies import tiny_study

NAMES = [
    "=1+1",
    "a|b",
    "<img src=x>",
    "$import no_such_module",
    "%a.json",
    "@::b",
    "*x* [y](z) _w_",
]


@pytest.fixture(scope="module", params=["classification", "multilabel", "segmentation"])
def exported(request, tmp_path_factory):
    folder = paired(tmp_path_factory.mktemp(request.param), 1)
    config = tiny_study(1, task=request.param, classes=["none of them", *NAMES])
    site = config.sites[0]
    export_tested(build_network(config), config, site, load_site(config, site), folder)
    return folder


def test_the_card_shows_each_name_in_a_cell_of_its_own(exported):
    page = MarkdownIt().enable("table").render((exported / "model/README.md").read_text())
    assert "<img" not in page
    for name in NAMES:
        assert f"<td>{html.escape(name)}</td>" in page


def test_no_cell_of_the_table_is_a_formula(exported, tmp_path):
    model = load_model(exported / "model")
    (written,) = model.predict_files(exported / "images", tmp_path)
    if model.task == "segmentation":
        assert not (tmp_path / "predictions.csv").exists()
        return
    with (tmp_path / "predictions.csv").open(newline="") as file:
        header, row = csv.reader(file)
    assert [cell.removeprefix("'") for cell in header[3:]] == NAMES
    assert not any(cell.startswith(("=", "@")) for cell in header + row)
    assert list(json.loads(written.read_text())["probabilities"])[1:] == NAMES


def test_the_bundle_passes_monais_checks_and_runs_on_the_data_that_it_is_given(exported, tmp_path):
    configs = exported / "model/configs"
    files = {
        "config_file": str(configs / "inference.json"),
        "meta_file": str(configs / "metadata.json"),
    }
    monai.bundle.verify_net_in_out("network_def", **files)
    workflow = monai.bundle.ConfigWorkflow(
        **files, workflow_type="infer", bundle_root=str(configs.parent), output_dir=str(tmp_path)
    )
    workflow.initialize()
    assert workflow.check_properties() == []
    assert [name.replace(" ", "") for name in workflow.channel_def.values()][1:] == [
        name.replace(" ", "") for name in NAMES
    ]

    workflow.dataset_data = [{"image": str(exported / "images/c0.png")}]
    workflow.initialize()
    ((written,),) = workflow.run()
    assert written.stem == "c0"
