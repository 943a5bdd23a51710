"""What each caveat says to the reader of a model card or an audit."""

from secure_fl.caveats import Caveat

SENTENCES: dict[Caveat, str] = {
    "no_patient_ids": (
        "The data does not name every image's patient. A patient with several images may be in "
        "both training and test, which makes the scores too high."
    ),
    "doubtful_patient_ids": (
        "Some patient ids may belong to one person, who may then be in both training and test."
    ),
    "left_out": "Some files or table rows were left out, as they could not be matched or read.",
    "images_removed": "Some images were removed before the study was resumed.",
    "images_added": "Some images were added before the study was resumed.",
    "images_changed": "Some images or their labels were changed before the study was resumed.",
    "label_meaning": "Some labels were read as a class that their own names do not confirm.",
    "absent_class": "At least one class appears in no training image.",
    "lost_structure": "Some structures are too small to survive at the network's input size.",
    "other": "The data has further warnings, which `secure-fl check` lists at the site.",
}
