"""Train nnU-Net on all of a study's training patients for some CPU-seconds, and test it.

    OMP_NUM_THREADS=1 python scripts/nnunet_pooled.py hearts.yaml OUT --seconds 400

It needs `nnunetv2`, which secure-fl does not depend on. Each site's `data` must be a manifest of
`.nii.gz` volumes of MRI, with the columns image, label, patient and split.
"""

import argparse
import csv
import json
import os
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import yaml

NAME = "Dataset001_Pooled"


def cases(study, folder, split):
    for site in study["sites"]:
        manifest = (folder / site["data"]).resolve()
        for row in csv.DictReader(manifest.read_text().splitlines()):
            if row["split"] == split:
                files = (manifest.parent / row[key] for key in ("image", "label"))
                yield site["name"], row["patient"], *files


def prepare(raw, classes, training, configuration):
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api

    for number, (_, _, image, label) in enumerate(training):
        for link, file in (f"imagesTr/{number}_0000", image), (f"labelsTr/{number}", label):
            (raw / link).parent.mkdir(parents=True, exist_ok=True)
            (raw / f"{link}.nii.gz").symlink_to(file)
    dataset = {
        "channel_names": {"0": "MRI"},
        "labels": {name: index for index, name in enumerate(classes)},
        "numTraining": len(training),
        "file_ending": ".nii.gz",
    }
    (raw / "dataset.json").write_text(json.dumps(dataset))
    api.extract_fingerprint_dataset(1, num_processes=1)
    plans, _ = api.plan_experiment_dataset(1)
    api.preprocess_dataset(1, configurations=[configuration], num_processes=[1])
    return plans, dataset


def train(plans, dataset, configuration, seconds):
    """nnU-Net's own loop, but its learning rate falls over the time and not over 1,000 epochs."""
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    os.environ.update(nnUNet_n_proc_DA="0")  # No workers, so that augmentation counts in the time.
    plans = plans | {"continue_training": False}
    trainer = nnUNetTrainer(plans, configuration, "all", dataset, torch.device("cpu"))
    trainer.on_train_start()
    trainer.network.train()
    start, steps = time.process_time(), 0
    while (share := (time.process_time() - start) / seconds) < 1:
        trainer.lr_scheduler.step(share * trainer.num_epochs)
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.save_checkpoint(f"{trainer.output_folder}/checkpoint_final.pth")
    print(f"{steps} steps of {trainer.batch_size} x {trainer.configuration_manager.patch_size}")
    return trainer.output_folder_base


def score(folder, classes, testing):
    """Dice as secure-fl gives it: over a patient's voxels, then classes, patients and sites."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(folder, ["all"])
    reader = predictor.plans_manager.image_reader_writer_class()
    counts = defaultdict(lambda: defaultdict(lambda: np.zeros((len(classes) - 1, 2))))
    for site, patient, image, label in testing:
        found = predictor.predict_single_npy_array(*reader.read_images([str(image)]))
        truth = reader.read_seg(str(label))[0][0]
        pairs = ((found == index, truth == index) for index in range(1, len(classes)))
        counts[site][patient] += [(2 * (a & b).sum(), a.sum() + b.sum()) for a, b in pairs]
    dice = {
        site: float(np.mean([100 * each[:, 0] / each[:, 1] for each in patients.values()]))
        for site, patients in counts.items()
    }
    return dice | {"mean": float(np.mean(list(dice.values())))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--configuration", choices=["2d", "3d_fullres"], default="2d")
    given = parser.parse_args()
    # nnU-Net reads these as it is imported.
    for part in "raw", "preprocessed", "results":
        os.environ[f"nnUNet_{part}"] = str(given.out / part)
    os.environ.update(nnUNet_n_proc_DA="1", nnUNet_compile="false")
    study = yaml.safe_load(given.study.read_text())
    training, testing = (list(cases(study, given.study.parent, s)) for s in ("train", "test"))
    raw = given.out / "raw" / NAME
    plans, dataset = prepare(raw, study["classes"], training, given.configuration)
    folder = train(plans, dataset, given.configuration, given.seconds)
    print(json.dumps(score(folder, study["classes"], testing)))


if __name__ == "__main__":
    main()
