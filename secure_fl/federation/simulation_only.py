"""The settings that a real study must not have. The driver and each site both check."""

from secure_fl.config.agreed import Study


def simulation_settings(config: Study) -> list[str]:
    """The keys in `config` that only a simulation may have."""
    return [
        f"sites[{index}].{key}"
        for index, site in enumerate(config.sites)
        for key in ("fault", "shift")
        if getattr(site, key) is not None
    ]
