import pytest

from tests.gate.driver import Driver
from tests.studies import tiny_study


@pytest.fixture
def make():
    """Makes a `Driver` of real sites, whose policies have these `terms`."""
    drivers = []

    def make(sites=3, terms=None, **settings):
        usual = {"rounds": 12, "screening": "none", "training": {"steps": 1}}
        drivers.append(Driver(tiny_study(sites, **usual | settings), **terms or {}))
        return drivers[-1]

    yield make
    for driver in drivers:
        driver.host.close()
