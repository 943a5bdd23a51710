import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import pytest

from secure_fl.audit.decisions import CohortHistory
from secure_fl.reports.charts import by_round
from secure_fl.reports.grid import standalone
from secure_fl.simulation.simulate import simulate
from secure_fl.storage.summary import read_summary
from tests.audit.kit import HOSTILE, Page, audit, command
from tests.federation.harness import QuickLearner, Rig
from tests.studies import tiny_study

REJECTED = "#c2410c"


def red_cells(picture):
    paths = (node for node in ElementTree.fromstring(picture).iter() if node.get("d"))
    return sum(path.get("d").count("M") for path in paths if REJECTED in path.get("style", ""))


def lines(folder):
    """The number of points in each data line of the report's charts."""
    page = (folder / "report.html").read_text("utf-8")
    charts = "".join(re.findall(r'by round">(.*?)</svg>', page, re.DOTALL))
    return [
        path.count("L") + 1
        for path in re.findall(r'd="([^"]*)" style="fill: none; [^"]*width: 1.5', charts)
    ]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    simulate(tiny_study(rounds=3), out := tmp_path_factory.mktemp("plain"))
    return out


def test_report_has_each_sites_result_and_without_dp_its_curves(private, plain):
    for folder, curves in (private, 0), (plain, 3 * 3):
        page = audit(folder).page("report.html")
        for name, site in read_summary(folder).sites.items():
            assert f"{name} finished 3 {100 * site.metrics['dice']:.1f}" in page.text
        assert ("validation Dice" in page.text) == bool(curves)
        assert "Synthetic data" in page.text
        assert lines(folder) == [3] * curves


def test_classifier_is_reported_and_attacked_too(tmp_path):
    simulate(
        tiny_study(1, patients=20, rounds=1, task="classification", allow_peer_visibility=True),
        tmp_path,
    )
    result = audit(tmp_path, leakage=True)
    assert "Accuracy Balanced accuracy" in result.page("report.html").text
    assert "validation accuracy" in result.page("report.html").text
    assert "No peer received a sum" in result.page().text


def test_scores_that_were_not_shared_show_only_at_the_site(real):
    own, operators = (audit(f).page("report.html") for f in (real.at("site-a"), real.first))
    assert "Dice" in own.text
    assert "Dice" not in operators.text


def test_curves_that_were_shared_come_with_the_extract(plain, tmp_path):
    run = shutil.copytree(plain, tmp_path / "run")
    path = run / "aggregator" / "extracts" / "a.json"
    assert command("audit", run / "sites" / "site-a", "--make-extract", path) == 0
    audit(run / "aggregator")
    assert lines(run / "aggregator") == [3, 3]


def test_report_gives_reasons_and_tells_common_events_once(rough):
    text = audit(rough).page("report.html").text
    assert "site-a 0 Its sum failed its tag. round 1" in text
    assert "site-c left the study" in text
    assert text.count("units local from now on") == 1


def test_operator_sees_and_is_warned_of_a_cohort_that_keeps_being_rejected(tmp_path):
    class Sceptic(QuickLearner):
        def merge(self, round_, sources):
            merged = super().merge(round_, sources)
            decisions = [replace(d, accepted=d.cohort != 2) for d in merged.decisions]
            return replace(merged, decisions=tuple(decisions))

    config = tiny_study(rounds=3, cohort_size=1, allow_peer_visibility=True)
    Rig(tmp_path, learners=Sceptic).simulate(config)
    result, warning = audit(tmp_path), "Cohort 2 (site-c) kept being rejected, in rounds 1 to 3"
    picture = (tmp_path / "decisions.svg").read_text("utf-8")
    assert warning in result.found("warning")["keeps_rejected"]
    assert warning in result.page("report.html").text
    assert warning in picture
    assert red_cells(picture) == 1 + 2 * 3  # the key, and two judges in three rounds


def test_site_that_keeps_rejecting_is_named_in_audit_and_report(tmp_path):
    def learners(config, site, *arguments, **options):
        learner = QuickLearner(config, site, *arguments, **options)

        def reject_all(round_, sources):
            merged = QuickLearner.merge(learner, round_, sources)
            decisions = (replace(each, accepted=False) for each in merged.decisions)
            return replace(merged, decisions=tuple(decisions))

        if site.name == "site-b":
            learner.merge = reject_all
        return learner

    Rig(tmp_path, learners=learners).simulate(tiny_study(rounds=3, screening="none"))
    result, warning = audit(tmp_path / "aggregator"), "site-b rejected every sum in rounds 1 to 3"
    assert result.found("warning")["keeps_rejecting"].count("rejected every sum") == 1
    assert warning in result.page().text
    assert warning in result.page("report.html").text


def test_picture_of_a_large_study_has_a_row_for_each_cohort():
    sites = [f"site-{n}" for n in range(60)]
    cohorts = [
        CohortHistory(
            cohort=c,
            sites=sites[3 * c : 3 * c + 3],
            accepted={r: dict.fromkeys(sites, (c, r) != (4, 7)) for r in range(1, 51)},
            skipped=(),
            kept_being_rejected=(),
        )
        for c in range(20)
    ]
    picture = standalone(cohorts)
    assert red_cells(picture) == 2
    assert len(picture) < 100_000


def test_text_in_a_chart_stays_text_whatever_the_users_matplotlibrc_says():
    label = rf"$x^2$ $\nonsense$ {HOSTILE}"
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        page = Page(by_round({"a": [(1, 0.5), (2, 0.7)]}, label))
    assert label in page.text
    assert not {"script", "img"} & set(page.tags)
