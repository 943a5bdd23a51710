"""What a site's own operator is told of a refusal or a failure."""

import contextlib
from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.federation.codes import Code
from secure_fl.federation.meanings import MEANINGS
from secure_fl.federation.problem import PROBLEM
from secure_fl.federation.site_log import LOG

_UNWRITTEN: frozenset[Code] = frozenset({"died", "late", "memory"})
"""The job may have had no chance to write down what happened."""


def explain(config: StudyConfig, site: str, home: Path, code: Code) -> str:
    who = f"{site}'s job" if code in _UNWRITTEN else site
    text = f"{who} {MEANINGS[code].text.format(device=config.resources_at(site).wanted_device)}"
    with contextlib.suppress(OSError):
        # This file never names a patient. Ray keeps a job's output where others can read it.
        detail = (home / PROBLEM).read_text("utf-8")
        if code not in _UNWRITTEN and detail not in text:
            text = f"{site}: {detail.rstrip('.')}."
    return f"{text} See {home / LOG}."
