"""`withdraw`: a patient leaves the data, the cache and later rounds."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import secure_fl
from secure_fl.cli.main import main
from secure_fl.data.layouts.split import read_kept
from secure_fl.data.site import read_site
from secure_fl.errors import DataError
from secure_fl.files.cache_claims import CLAIM, read_claim, run_cache
from secure_fl.jobs.finish import finish
from secure_fl.privacy.ledger import read_ledger
from secure_fl.storage.home import site_home
from secure_fl.storage.metrics import read_metrics
from secure_fl.storage.patient_record import PATIENTS
from tests.network.consortium import DP
from tests.network.kit import Deployment
from tests.studies import tiny_study

SITE = "site-a"


def manifest(folder, ids, seed=0):
    """Each patient has two images."""
    rng, rows = np.random.default_rng(seed), ["patient,image,label"]
    folder.mkdir()
    for patient, number in ((patient, number) for patient in ids for number in (1, 2)):
        mask = np.zeros((16, 16), np.uint8)
        mask[4 : rng.integers(8, 12), 4:10] = 1
        for kind, pixels in (
            ("image", 100 * mask + rng.integers(0, 99, mask.shape)),
            ("mask", mask),
        ):
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{patient}-{number}-{kind}.png")
        rows.append(f"{patient},{patient}-{number}-image.png,{patient}-{number}-mask.png")
    (folder / "manifest.csv").write_text("\n".join(rows))
    return str(folder / "manifest.csv")


def patients(data):
    return [
        {origin.patient for origin in split.origins} for split in (data.train, data.val, data.test)
    ]


def read(data, folder=None, run=None, **own):
    config = tiny_study(4, at={0: {"data": data, **own}})
    return read_site(config, config.sites[0], folder or site_home(SITE), run)


def cached():
    claims = [read_claim(path) for path in run_cache().glob(f"*{CLAIM}")]
    held = {name for c in claims for key in c.copies for name in c.copies[key]}
    return held, len(list(run_cache().glob("[0-9a-f]" * 64)))


def after_round_one(study, act):
    """Call `act` with the split, once the site has stored its first round."""

    def on_step(party, request, moment):
        if (party, moment) == (SITE, "after") and read_metrics(study.run_folder(SITE)):
            study.on_step = lambda *_: None
            act(read_kept(study.home(SITE)).patients)

    study.on_step = on_step


IDS = [f"p{number}" for number in range(10)]


@pytest.mark.parametrize("dp", [None, {**DP, "steps": 2}])
def test_a_patient_who_leaves_in_mid_run_is_in_no_later_round_and_the_card_still_counts_them(
    stack, tmp_path, capsys, dp
):
    data = manifest(tmp_path / "scans", IDS)
    config = tiny_study(at={0: {"data": data}}, dp=dp, merge="average")
    study, gone = Deployment(stack, config, tmp_path / "deployed", finish), []
    home = study.home(SITE)

    def withdraw(sides):
        patient, before = min(p for p in sides if sides[p] == "train"), cached()
        gone.extend([patient, sides, before, secure_fl.withdraw(patient.upper(), site=SITE)])
        gone.append(cached())
        for file in (tmp_path / "scans").glob(f"{patient}-*"):
            file.unlink()

    after_round_one(study, withdraw)
    assert study.start().result().sites[SITE].rounds == 2
    patient, sides, before, then, after = gone
    assert (then.runs[0].rounds, then.runs[0].sums, then.runs[0].models) == ((1,), (1,), ())
    theirs = {name for name in before[0] if f"/{patient}-" in name}
    assert (len(theirs), after) == (4, (before[0] - theirs, before[1] - 2))

    run = study.run_folder(SITE)
    assert not [
        name for name in json.loads((run / "data.json").read_text())["images"] if patient in name
    ]
    assert read_kept(home).patients == sides
    trained = list(sides.values()).count("train")
    card = (run / ("evaluation.md" if dp else "model/README.md")).read_text()
    assert f"{trained} training, " in card and "1 training and 0 validation patients were" in card
    if dp:
        entries = read_ledger(home / "ledger").entries
        assert (
            len({e.release.noise_multiplier for e in entries if e.release.kind == "gradients"}) == 1
        )
    assert not [f for f in secure_fl.audit_run(run, leakage=False).findings if f.level == "failure"]

    (entered,) = secure_fl.withdraw(patient, site=SITE, dry_run=True).runs
    assert (entered.side, entered.certain, entered.rounds, entered.sums) == (
        "train",
        True,
        (1,),
        (1, 2),
    )
    assert (run / "model" in entered.models, entered.partners) == (True, ("site-b", "site-c"))

    # A test patient has shaped nothing, but is in a picture.
    tested = min(p for p in sides if sides[p] == "test")
    assert (run / "examples.png").exists()
    assert main(["withdraw", tested, "--site", SITE]) == 0
    shown = capsys.readouterr().out
    assert "who shaped no model" in shown and str(run / "evaluation.json") in shown
    assert ("  model " in shown, (run / "examples.png").exists()) == (False, False)

    # A run of an earlier release has no list of its patients.
    (run / PATIENTS).unlink()
    assert main(["withdraw", patient, "--site", SITE, "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert "perhaps" in shown and "  sums     round 1 to 2\n" in shown


def test_a_patient_leaves_every_dataset_and_nobody_else_changes_side_or_part(tmp_path):
    secure_fl.keygen(SITE)
    first, second = manifest(tmp_path / "a", IDS), manifest(tmp_path / "b", IDS[3:], seed=1)
    for name, data in (("a", first), ("b", second)):
        secure_fl.save_dataset(name, site=SITE, data=data)
    (before := read(first)).keep_split()
    half = set().union(*patients(read(first, part="1/2", role="train_only")))
    patient = max(patients(before)[0])
    assert secure_fl.withdraw(patient, site=SITE).datasets == ("a", "b")
    assert patients(read(first)) == [side - {patient} for side in patients(before)]
    assert set().union(*patients(read(first, part="1/2", role="train_only"))) == half - {patient}
    assert set().union(*patients(read(second, role="test_only"))) == set(IDS[3:]) - {patient}


def test_an_unknown_id_is_taken_for_a_slip_and_a_dry_run_changes_nothing(tmp_path, capsys):
    secure_fl.keygen(SITE)
    secure_fl.save_dataset("a", site=SITE, data=manifest(tmp_path / "a", ["smith-1", "jones-2"]))
    for slip in ("smith-11", " "):
        assert main(["withdraw", slip, "--site", SITE]) == 2
    assert "Similar ids are 'smith-1'" in capsys.readouterr().err
    assert main(["withdraw", "smith-1", "--site", SITE, "--dry-run"]) == 0
    assert read_kept(site_home(SITE)).withdrawn.patients == {}
    assert main(["withdraw", "later-3", "--site", SITE, "--unseen"]) == 0
    assert list(read_kept(site_home(SITE)).withdrawn.patients) == ["later-3"]


def test_a_site_goes_on_without_its_only_validation_and_test_patients(stack, tmp_path):
    config = tiny_study(patients=3, training={"steps": 2, "keep": "best"})
    study = Deployment(stack, config, tmp_path / "deployed", finish)

    def withdraw(sides):
        for patient in (patient for patient, side in sides.items() if side != "train"):
            secure_fl.withdraw(patient, site=SITE)

    after_round_one(study, withdraw)
    assert study.start().result().sites[SITE].rounds == 2
    card = (study.run_folder(SITE) / "model" / "README.md").read_text()
    assert "1 training, 1 validation and 0 test patients" in card
    assert "withdrawals have left val, test empty" in (study.home(SITE) / "site.log").read_text()


def test_a_patient_who_leaves_during_the_export_stays_in_no_picture(stack, tmp_path):
    def export(learner, folder):
        if learner.site.name == SITE:
            secure_fl.withdraw(learner.data.test.origins[0].patient, site=SITE)
        return finish(learner, folder)

    study = Deployment(stack, tiny_study(patients=3, rounds=1), tmp_path / "deployed", export)
    assert study.start().result().sites[SITE].rounds == 1
    assert not (study.run_folder(SITE) / "examples.png").exists()
    assert (study.run_folder("site-b") / "examples.png").exists()


def test_an_image_gives_away_a_withdrawn_or_shared_patient_under_another_id(stack, tmp_path):
    data = manifest(tmp_path / "scans", IDS)
    study = Deployment(stack, tiny_study(at={0: {"data": data}}, rounds=1), tmp_path / "deployed")
    study.start().result()
    shutil.copytree(tmp_path / "scans", tmp_path / "copy")
    renamed = tmp_path / "copy" / "manifest.csv"
    renamed.write_text(renamed.read_text().replace("\np", "\nq"))
    separate = secure_fl.save_dataset("copy", site=SITE, data=renamed, separate=True)
    with pytest.raises(DataError, match="declared to share no patient"):
        read(str(renamed), separate.folder(site_home(SITE)))
    secure_fl.withdraw("p3", site=SITE)
    with pytest.raises(DataError, match="'q3': has an image of a patient who was withdrawn"):
        read(str(renamed))
    secure_fl.withdraw("q3", site=SITE)
    assert len(set().union(*patients(read(str(renamed))))) == len(IDS) - 1
