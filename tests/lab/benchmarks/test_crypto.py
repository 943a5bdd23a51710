import json

import pytest

from secure_fl.cli.main import main


def test_json_is_one_object_whose_headline_follows_from_its_rows(capfd):
    assert main(["bench", "crypto", "--parameters", "9000", "--cohorts", "3", "--json"]) == 0
    report = json.loads(capfd.readouterr().out)
    ours, ckks, plain = report["rows"]
    seconds = [r["encrypt_seconds"] + r["add_seconds"] + r["decrypt_seconds"] for r in (ours, ckks)]
    assert report["cpu_ratio_vs_ckks"] == pytest.approx(seconds[1] / seconds[0])
    assert report["upload_bytes_per_parameter"] == ours["upload_bytes"] / 9000
    assert ours["upload_bytes"] < plain["upload_bytes"] == 36_000 < ckks["upload_bytes"]
    assert all(0 < row["max_error"] < 6e-5 for row in (ours, ckks))


def test_aggregator_is_measured_holding_both_cohorts_sums(capfd):
    assert main(["bench", "aggregator", "--parameters", "100000", "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert 5e5 < result["sum_bytes"] < 5.1e5 < result["peak_memory_bytes"]


@pytest.mark.parametrize(("option", "value"), [("--parameters", "0"), ("--cohorts", "65")])
def test_impossible_sizes_are_bad_input(option, value, capfd):
    assert main(["bench", "crypto", option, value]) == 2
    assert option in capfd.readouterr().err
