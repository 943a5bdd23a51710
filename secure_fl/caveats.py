"""Data warnings in the form that may leave a site: fixed sentences that name nobody.

A warning's own text names files and patients, and stays in the site's log. Its caveat goes into
the journal, the model card and the audit.
"""

from typing import Literal

Caveat = Literal[
    "no_patient_ids",
    "doubtful_patient_ids",
    "left_out",
    "images_removed",
    "images_added",
    "images_changed",
    "label_meaning",
    "absent_class",
    "lost_structure",
    "other",
]

SUMMARY_KEY = "data_warnings"
"""Where a site's shared test results list its caveats."""

ABOUT_PIXELS: frozenset[Caveat] = frozenset(
    {"left_out", "label_meaning", "absent_class", "lost_structure", "other"}
)
"""One patient's image or label can decide these, so a site under DP does not publish them."""
