"""What the commands do, as functions. `secure_fl` exports them; docs/api.md describes them.

Each imports what it needs when it is called, so that none pays for another's libraries.
"""

from secure_fl.api.arguments import DEMO
from secure_fl.api.hospitals import (
    approve,
    check_join,
    coordinate,
    deploy_local,
    finish,
    join,
    keygen,
    status,
)
from secure_fl.api.models import evaluate, predict
from secure_fl.api.records import audit_run, make_extract, plan
from secure_fl.api.studies import check, compare, init, run, simulate

__all__ = [
    "DEMO",
    "approve",
    "audit_run",
    "check",
    "check_join",
    "compare",
    "coordinate",
    "deploy_local",
    "evaluate",
    "finish",
    "init",
    "join",
    "keygen",
    "make_extract",
    "plan",
    "predict",
    "run",
    "simulate",
    "status",
]
