import json

from secure_fl.cli.main import main


def test_link_benchmark_counts_a_sums_requests(capsys):
    options = "--megabytes", "3", "--milliseconds", "2", "--megabits", "1000", "--json"
    assert main(["bench", "link", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["usual_sum_requests"], report["requests_in_a_row"]) == (3, 6)
    assert 0 < report["stream_mb_a_second"] < 125
