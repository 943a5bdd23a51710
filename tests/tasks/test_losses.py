"""What each task's loss teaches, and what it leaves alone."""

import json

import monai
import numpy as np
import pytest
import torch
from pydantic import ValidationError

from secure_fl.config.study import StudyConfig
from secure_fl.data.samples import IGNORED, Grid, Sample
from secure_fl.errors import ConfigError
from secure_fl.tasks.table import task_of
from tests.studies import tiny_study

CLASSES = ["background", "rim", "core", "vessel"]
REGIONS = {"whole": ["rim", "core"], "core": ["core"]}
FOCAL = "monai.losses:DiceFocalLoss"


def task(site=None, loss=None, **settings):
    config = tiny_study(1, at={0: site or {}}, classes=CLASSES, training={"loss": loss}, **settings)
    return task_of(config, config.sites[0])


def own(quirk):
    return {"factory": "tests.tasks.clinic:loss", "arguments": {"quirk": quirk}}


def batch(task):
    generator = torch.Generator().manual_seed(1)
    logits = torch.randn(3, *task.outputs.shape(task.image_size), generator=generator)
    return logits.requires_grad_(), task.random_labels(generator)


def gradient(task, logits, labels):
    return torch.autograd.grad(task.losses(logits, labels).sum(), logits)[0]


def test_the_loss_of_regions_is_monais_on_each_image():
    regions = task(regions=REGIONS)
    logits, labels = batch(regions)
    truth = torch.stack([(labels == 1) | (labels == 2), labels == 2], 1).float()
    dice = monai.losses.DiceLoss(sigmoid=True)
    entropy = torch.nn.BCEWithLogitsLoss()
    expected = [dice(x[None], y[None]) + entropy(x, y) for x, y in zip(logits, truth, strict=True)]
    torch.testing.assert_close(regions.losses(logits, labels), torch.stack(expected))


@pytest.mark.parametrize("loss", [None, FOCAL])
@pytest.mark.parametrize("settings", [{}, {"regions": REGIONS}, {"site": {"annotates": "core"}}])
def test_predictions_at_ignored_pixels_change_no_loss_and_no_score(loss, settings):
    chosen = task(loss=loss, **settings)
    logits, labels = batch(chosen)
    labels[:, :5] = labels[2] = IGNORED
    other = torch.where((labels == IGNORED)[:, None], -3 * logits, logits)

    assert chosen.losses(logits, labels).isfinite().all()
    assert torch.equal(chosen.losses(logits, labels), chosen.losses(other, labels))
    assert torch.equal(chosen.tally(logits, labels), chosen.tally(other, labels))
    assert gradient(chosen, logits, labels)[:2, :, 5:].any()


def test_ignoring_part_of_an_image_is_like_cutting_it_off():
    for chosen in (task(), task(regions=REGIONS)):
        logits, labels = batch(chosen)
        cut = chosen.losses(logits[:, :, 5:], labels[:, 5:])
        labels[:, :5] = IGNORED
        torch.testing.assert_close(chosen.losses(logits, labels), cut)


@pytest.mark.parametrize("loss", [None, FOCAL])
def test_a_class_that_a_site_does_not_outline_is_as_right_as_background(loss):
    partial = task({"annotates": ["core"]}, loss)
    logits, labels = batch(partial)
    expected = partial.losses(logits, labels * (labels == 2))

    torch.testing.assert_close(partial.losses(logits[:, [3, 0, 2, 1]], labels), expected)
    assert not torch.allclose(partial.losses(logits[:, [2, 1, 0, 3]], labels), expected)
    assert partial.tally(logits, labels).shape == (3, 1, 3)


@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        ({"regions": REGIONS, "site": {"annotates": ["whole"]}}, None),
        ({"regions": REGIONS, "site": {"annotates": ["whole"]}}, FOCAL),
        ({"task": "multilabel", "site": {"annotates": CLASSES[:1]}}, None),
        ({"task": "multilabel", "site": {"annotates": CLASSES[:1]}}, "torch.nn:BCEWithLogitsLoss"),
    ],
)
def test_an_independent_output_that_a_site_does_not_label_gets_no_gradient(settings, loss):
    partial = task(loss=loss, **settings)
    found = gradient(partial, *batch(partial))
    assert found[:, 0].any()
    assert not found[:, 1:].any()


def test_an_unknown_finding_is_neither_learnt_nor_scored():
    findings = task(task="multilabel")
    labels = torch.tensor([[1, 0, 0, 0], [0, 0, 0, 0], [IGNORED, 0, 0, 0]])
    logits = torch.tensor([[1.0] * 4, [0.0] * 4, [2.0] * 4], requires_grad=True)
    assert gradient(findings, logits, labels)[:, 0].ne(0).tolist() == [True, True, False]
    assert findings.score(findings.tally(logits.detach(), labels)) == 1


def test_an_image_is_drawn_with_its_rarest_finding():
    labels = [[1, 0, 0, 0], [1, 0, 0, 0], [1, 0, 1, 0], [0, 0, 0, IGNORED]]
    samples = [Sample(None, np.array(label, np.uint8)) for label in labels]
    assert task(task="multilabel").strata(samples).tolist() == [1, 1, 3, 0]


def test_regions_become_the_class_that_agrees_best_and_never_stick_out():
    regions = task(regions=REGIONS)
    whole, core = [0.1, 0.9, 0.9, 0.4, 0.1], [0.1, 0.2, 0.8, 0.9, 0.6]
    probabilities = np.array([[whole], [core]], np.float32)
    expected = [[0, 1, 2, 2, 0]]
    assert regions.decide(probabilities).tolist() == expected
    assert regions.decide(probabilities, Grid((1, 5), (1, 5), None)).tolist() == expected
    tally = regions.tally(torch.logit(torch.tensor(probabilities))[None], torch.tensor([expected]))
    assert tally.tolist() == [[[3, 3, 3], [2, 2, 2]]]


@pytest.mark.parametrize("loss", [None, FOCAL])
def test_each_head_of_deep_supervision_counts_half_the_one_before(loss):
    chosen = task(loss=loss)
    logits, labels = batch(chosen)
    expected = (2 * chosen.losses(logits, labels) + chosen.losses(-logits, labels)) / 3
    heads = torch.stack([logits, -logits], 1)
    torch.testing.assert_close(chosen.losses(heads, labels), expected)
    torch.testing.assert_close(chosen.loss(heads, labels), expected.mean())


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (FOCAL, monai.losses.DiceFocalLoss(to_onehot_y=True, softmax=True)),
        (
            {"factory": "monai.losses:DiceLoss", "arguments": {"batch": True}},
            monai.losses.DiceLoss(to_onehot_y=True, softmax=True, batch=True),
        ),
        (own("one_hot"), monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)),
        (own("torch"), lambda x, y: torch.nn.functional.cross_entropy(x, y[:, 0])),
        (own(None), lambda x, y: torch.nn.functional.cross_entropy(x, y[:, 0])),
    ],
)
def test_an_own_loss_gives_what_it_would_in_the_users_own_loop(loss, reference):
    chosen = task(loss=loss)
    logits, labels = batch(chosen)
    torch.testing.assert_close(chosen.loss(logits, labels), reference(logits, labels[:, None]))


def test_a_classifier_takes_torchs_and_monais_losses():
    for loss in ("torch.nn:CrossEntropyLoss", "monai.losses:FocalLoss"):
        chosen = task(loss=loss, task="classification", dp={"epsilon": 8})
        assert gradient(chosen, *batch(chosen)).any()


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (own("upside_down"), "no lower for right predictions"),
        (own("number"), "returned a float"),
        (own("nan"), "no finite gradient"),
        (own("learns"), "trainable parameters"),
        ("torch.nn:BCELoss", "fails on logits"),
        ("tests.tasks.clinic:absent", "cannot be imported"),
        ("os:getcwd", "not known to build a loss"),
        ("pathlib:Path", "not known to build a loss"),
    ],
)
def test_a_loss_that_cannot_work_is_refused(loss, cause):
    with pytest.raises(ConfigError, match=f"training.loss: .*{cause}"):
        _ = task(loss=loss).own_loss


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        ({"factory": "monai.losses:DiceLoss", "arguments": {"batch": True}}, "couples the images"),
        (own("remembers"), "remembers earlier images"),
    ],
)
def test_dp_refuses_a_loss_that_mixes_patients(loss, cause):
    assert task(loss=loss).own_loss
    with pytest.raises(ConfigError, match=cause):
        _ = task(loss=loss, dp={"epsilon": 8}).own_loss


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"regions": {"whole": ["rim", "cor"]}}, "'cor', which is not a foreground class"),
        ({"regions": {"all": ["background", "rim"]}}, "not a foreground class"),
        ({"regions": {"a": ["rim", "core"], "b": ["core", "rim"]}}, "the same classes"),
        ({"regions": REGIONS, "task": "multilabel"}, "parts of a mask"),
        ({"site": {"annotates": ["liver"]}}, "'liver' is not something that the model finds"),
        ({"site": {"annotates": ["background"]}}, "'background' is not something"),
        ({"site": {"annotates": ["rim"]}, "regions": REGIONS}, "Use any of: whole, core"),
        ({"site": {"annotates": ["rim"]}, "task": "classification"}, "rules out all others"),
        ({"site": {"ignore_values": [9]}, "task": "classification"}, "Remove those images"),
        ({"site": {"annotates": ["rim"]}, "merge": "fca_binary"}, "keeps weights at each site"),
        ({"site": {"annotates": ["rim"]}, "screening": "ntk"}, "for labelling otherwise"),
        ({"evaluation": {"slice_spacing": 2}}, "no effect"),
        ({"evaluation": {"slices_as_volume": True}, "task": "multilabel"}, "2D segmentation"),
        ({"loss": "DiceLoss"}, "does not name code"),
    ],
)
def test_settings_that_do_not_fit_the_task_are_refused(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        task(**settings)


def test_the_order_of_regions_is_hashed_and_survives_sorted_keys():
    one, other = (task(regions=dict(order(REGIONS.items()))).config for order in (list, reversed))
    assert one.digest() != other.digest()
    stored = json.dumps(one.model_dump(mode="json"), sort_keys=True)
    assert StudyConfig.model_validate_json(stored).outputs.names == ("whole", "core")
