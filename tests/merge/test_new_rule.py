import numpy as np
import pytest
from pydantic import ValidationError

from secure_fl.errors import ConfigError
from secure_fl.merge.rules import COMBINE, Target
from secure_fl.merge.table import RULES, MergeRule
from tests.federation.harness import Rig
from tests.studies import tiny_study


def test_a_new_rule_takes_one_function_and_two_table_entries(tmp_path, monkeypatch):
    offers = []

    def median(offer):
        offers.append(offer)
        yield Target(np.median(offer.models, axis=0), np.zeros(len(offer.units)))

    monkeypatch.setitem(RULES, "median", MergeRule())
    monkeypatch.setitem(COMBINE, "median", median)
    summary = Rig(tmp_path).simulate(tiny_study(merge="median", screening="none"))
    assert [site.status for site in summary.sites.values()] == ["finished"] * 3
    assert [list(offer.sites) for offer in offers] == [[1, 2]] * 6
    assert not any(len(update.moments) for offer in offers for update in offer.updates)


def test_an_unknown_rule_is_an_error():
    with pytest.raises(ValidationError, match="fca_smooth"):
        tiny_study(merge="median")
    with pytest.raises(ConfigError, match="'median' is not a merge rule"):
        tiny_study().model_copy(update={"merge": "median"}).merge_rule  # noqa: B018
