"""Every field of a site's positions and replies, in the words that the plan and the audit use.

A test holds these tables against the types, so that no field can leave without being listed.
"""

from secure_fl.config.plan import Plan

Fields = dict[str, str]
"""The names of some fields, separated by spaces, and what those fields say."""

POSITION: Fields = {
    "turn phase": "the last sum that it began, and how far it has come with it",
    "again onward": "whether it can take part in that sum and the next, each as a fixed word such "
    "as that its privacy budget is spent, or that it undid the round's training",
    "basis lead": "how long it has trained without a sum",
    "changes most_changes": "how often its cohort's members have changed, and its limit on that",
    "sum_round receipt": "the round of its cohort's last sum, and a keyed hash of that sum",
    "outcome settled": "a keyed hash of the result of a vote, and whether that is in force",
    "at_fault": "whether it has found its own labels or weights at fault, unless it has DP",
    "seen": "how far it has seen each site come",
    "endorsed": "the round and the cohorts of the global model that it holds",
}

REPLY: Fields = {
    "version code": "the format's version, and a fixed code for success or the kind of failure",
    "about": "the name of a site whose terms differ from its own",
    "round": "the last round that it merged",
    "position": "its position, unsigned",
    "bytes_sent bytes_received shared_parameters": "counts of bytes and of shared parameters",
    "device gpu_unusable": "the kind of device, and whether it has a GPU that it cannot use",
    "roster": "the public keys that it has pinned",
    "readiness": "a fixed word for why it sent nothing",
    "lost_rounds": "how many rounds it paid for and lost",
    "attendance.members attendance.changes_left attendance.fewest": "the members of its last sum, "
    "and its policy's limits on absence",
    "failed_tag.cohort failed_tag.banned needs_keys": "which sum failed its tag, whether it has "
    "stopped trusting that cohort, and whether it needs new keys",
    " ".join(f"plan.{name}" for name in Plan.model_fields): "in a study without `image_size`, the "
    "settings that follow from the survey's total, which are the same at every site",
    "voucher": "its signature of that plan, for a site that lacks the total",
    "ending": "once it has finished, a signed statement of that, with its last round and the "
    "global model that it holds",
    "finding": "if it has found that, a signed statement of the round, and of whether it goes on",
    "metrics": "metrics, if its policy shares them",
}

CALLER: Fields = {
    "home start": "two random-looking tokens, by which a second `join` is told from a restart",
    "blocked": "a fixed word if its uploads or downloads keep failing",
    "served": "if a new coordinator asks, the run that it serves, whether it has opened that run, "
    "and the hash and kept settings of its study",
}

METRICS: Fields = {
    "loss": "its training loss",
    "validation_score": "its validation score",
    "epsilon": "the epsilon in its ledger, over all its runs",
    "rollback": "a fixed word for why it undid a round's training",
    "test test_global": "the test results of its own model and of the global one",
}

SCORES: Fields = {
    "dice dice_interval dice_by_class": "Dice, also by class",
    "hd95 hd95_interval hd95_unit": "HD95, with its unit",
    "accuracy accuracy_interval balanced_accuracy balanced_accuracy_interval": "plain and "
    "balanced accuracy",
    "auc auc_interval auc_by_class": "AUC, also by class",
    "sensitivity sensitivity_interval specificity specificity_interval precision "
    "precision_interval": "sensitivity, specificity and precision",
    "lesion_sensitivity lesion_sensitivity_interval lesion_precision "
    "lesion_precision_interval": "sensitivity and precision by lesion",
    "extra": "the measures that the study adds",
    "data_warnings": "fixed codes for warnings about the data",
}

FIGURES: Fields = {
    "values": "the common values of the subgroups' columns",
    "patients": "numbers of patients, in all and by class and subgroup",
    "scores.mean scores.error scores.patients auc.mean auc.error auc.patients": "mean scores, "
    "each with its standard error and number of patients",
    "at_fault": "how many sites have found their labels at fault",
    "calibration": "predicted and observed shares",
    "curves": "each round's mean validation score and loss",
    "noised": "under differential privacy, noised totals in place of those figures",
}


def in_words(fields: Fields) -> str:
    return "; ".join(fields.values())
