"""Code for a study, which makes a job's own process fail."""

import os
import signal
import sys
import time
from pathlib import Path

import torch

FLAG = "SECURE_FL_TEST_FAULT"
"""Names a file. If that exists, the job removes it and has the fault that it names."""


def loss():
    def entropy(logits, target):
        if "secure_fl.jobs" in sys.orig_argv and (flag := Path(os.environ[FLAG])).exists():
            fault = flag.read_text()
            flag.unlink()
            if fault == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "hangs":
                time.sleep(900)
            torch.empty(2**60, dtype=torch.uint8)
        return torch.nn.functional.cross_entropy(logits, target[:, 0])

    return entropy
