"""Tiny studies on generated images, for tests that need the real thing end to end."""

from secure_fl.config.study import StudyConfig

TINY_UNET = {
    "backbone": "unet",
    "arguments": {"channels": [4, 8], "strides": [2], "num_res_units": 0},
}


def site_name(index):
    return f"site-{chr(ord('a') + index)}" if index < 26 else f"site-{index}"


def tiny_study(sites=3, *, patients=8, at=None, **settings):
    """A study that takes a fraction of a second a round.

    `at` gives settings of single sites by position, as in `at={0: {"fault": "nan"}}`.
    """
    entries = [
        {"name": site_name(i), "data": f"phantom:{i + 1}:{patients}", **(at or {}).get(i, {})}
        for i in range(sites)
    ]
    defaults = {
        "classes": ["background", "organ"],
        "image_size": [16, 16],
        "channels": 1,
        "model": TINY_UNET,
        "training": {"steps": 2},
        "sites": entries,
        "rounds": 2,
        "engine": "in_process",
    }
    return StudyConfig.model_validate(defaults | settings)


def open_study(sites=3, data=None, **settings):
    """A study that leaves its size to the planner."""
    sources = data or [f"phantom:{index}:8" for index in range(sites)]
    entries = [{"name": f"site-{i}", "data": str(source)} for i, source in enumerate(sources)]
    defaults = {"classes": ["background", "organ"], "sites": entries}
    return StudyConfig.model_validate(defaults | {"allow_peer_visibility": True} | settings)
