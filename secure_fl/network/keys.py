"""The roster that a study file holds in `sites[].key`."""

from pathlib import Path

from secure_fl.config.study import StudyConfig
from secure_fl.crypto.derive import digest
from secure_fl.crypto.identity import PublicKey
from secure_fl.errors import ConfigError
from secure_fl.storage.home import site_home


def study_keys(config: StudyConfig) -> dict[str, str]:
    if lacking := [site.name for site in config.sites if site.key is None]:
        raise ConfigError(
            f"sites: no `key` is given for {', '.join(lacking)}. Run `secure-fl invite` with the "
            "coordinator's --out. Or have each site run `secure-fl keygen NAME`, and put the key "
            "that it prints in its entry."
        )
    return {site.name: site.key for site in config.sites if site.key}


def home_of(config: StudyConfig, site: str) -> Path:
    if site not in config.site_names:
        names = ", ".join(config.site_names)
        raise ConfigError(f"--site: {site!r} is not in the study. Use one of: {names}.")
    return site_home(site)


def fingerprint(key: str) -> str:
    """128 bits of a public key's hash, in groups that can be read out over the telephone."""
    digits = digest("fingerprint/v1", PublicKey.parse(key).raw).hex()
    return " ".join(digits[start : start + 4] for start in range(0, 32, 4))
