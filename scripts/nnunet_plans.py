"""Print what nnU-Net plans for the made-up cohorts of `tests/planning/test_nnunet.py`.

It needs `nnunetv2`, which secure-fl does not depend on. Run it from the repository's root.
"""

import math

import numpy as np
from nnunetv2.experiment_planning.experiment_planners import default_experiment_planner as nnunet
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape

from tests.planning.kit import COHORTS, cohort


def planned(name, gigabytes):
    images = cohort(name)
    flat = len(images[0].sides) == 2
    # nnU-Net lists the slice axis first, and gives a flat image one slice of 999 mm.
    shapes = [(1,) * flat + each.sides[::-1] for each in images]
    spacings = [(999,) * flat + (each.spacing[::-1] or (1, 1)) for each in images]
    dataset = {
        "channel_names": dict.fromkeys(range(len(images[0].channels)), "MRI"),
        "labels": {"background": 0, "organ": 1},
    }
    fingerprint = {
        "spacings": spacings,
        "shapes_after_crop": shapes,
        "median_relative_size_after_cropping": 1,
    }
    # Its planner reads these from a data set's folder.
    nnunet.maybe_convert_to_dataset_name = nnunet.join = lambda *parts: parts[-1]
    nnunet.isfile = lambda path: path == "dataset_fingerprint.json"
    nnunet.load_json = lambda path: dataset if path == "dataset.json" else fingerprint
    nnunet.get_filenames_of_train_images_and_targets = lambda *_: {}
    planner = nnunet.ExperimentPlanner(name, gigabytes)
    spacing = planner.determine_fullres_target_spacing()
    resampled = [compute_new_shape(*each, spacing) for each in zip(shapes, spacings, strict=True)]
    shape = np.median(resampled, axis=0)
    plan = planner.get_plans_for_configuration(
        spacing[flat:], shape[flat:], "", math.prod(shape) * len(images), {}
    )
    spacing = tuple(round(float(step), 3) for step in plan["spacing"][::-1])
    return spacing, tuple(map(int, plan["patch_size"][::-1]))


if __name__ == "__main__":
    for name in COHORTS:
        for gigabytes in 8, 24:
            print(f"{(name, gigabytes, *planned(name, gigabytes))},")
