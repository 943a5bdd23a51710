"""Pure functions that the tests' studies call again and again with the same arguments.

The real function answers each distinct call, and whatever it raises is raised every time.
"""

import copy
import functools
import hashlib
import math
import sys

from secure_fl.crypto.identity import PublicKey
from tests.studies import TINY_UNET

_MOST_PIXELS = 64 * 64
_MOST_ANSWERS = 20_000


def remembering(function, key_of):
    """`key_of` takes the same arguments. It gives None for a call that is not to be remembered."""
    answers = {}

    @functools.wraps(function)
    def remembered(*arguments):
        if (key := key_of(*arguments)) is None:
            return function(*arguments)
        try:
            answer = answers[key]
        except KeyError:
            if len(answers) >= _MOST_ANSWERS:
                answers.clear()
            answer = answers[key] = function(*arguments)
        return copy.deepcopy(answer)

    return remembered


def _signature(key, label, data, signature):
    return key.raw, label, hashlib.sha256(data).digest(), bytes(signature)


def _small_image(phantoms, patient, recipe):
    small = math.prod(recipe.image_size) * recipe.channels <= _MOST_PIXELS
    return (phantoms, patient, recipe.model_dump_json()) if small else None


def _tiny_model(config):
    """Any other model may depend on files, or on code that a test writes."""
    model = config.model
    tiny = (model.backbone, model.arguments) == (TINY_UNET["backbone"], TINY_UNET["arguments"])
    # A test may give sites different models by putting its own builder in place.
    builder = sys.modules["secure_fl.jobs.site_job"].build_network
    usual = builder is sys.modules["secure_fl.models.build"].build_network
    return config.model_dump_json() if tiny and usual and not model.weights else None


def remember(patch):
    patch.setattr(PublicKey, "verify", remembering(PublicKey.verify, _signature))
    # Only where the collected tests have loaded them: a test of settings should not wait for torch.
    if phantom := sys.modules.get("secure_fl.data.prepare.phantom"):
        patch.setattr(phantom.Phantoms, "draw", remembering(phantom.Phantoms.draw, _small_image))
    if site_job := sys.modules.get("secure_fl.jobs.site_job"):
        patch.setattr(site_job, "_shape", remembering(site_job._shape, _tiny_model))
