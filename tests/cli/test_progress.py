from pathlib import Path

import pytest
from rich.console import Console

from secure_fl.cli.progress import Board, print_summary, watching
from secure_fl.errors import RunError
from secure_fl.federation.progress import (
    RoundFinished,
    RoundStarted,
    SiteProgress,
    SiteRound,
    Started,
)
from secure_fl.storage.summary import SiteSummary, Summary

STARTED = Started((("a", "b", "c"), ("d", "e", "f")), rounds=10, completed=0)
SHARING = SiteRound((0,), (1,), 2000, loss=0.5, validation_score=0.75, epsilon=1.5)
SILENT = SiteRound((0, 1), (), 2000)


def test_off_a_terminal_a_round_is_one_plain_line(capsys):
    with watching(Path("out")) as listener:
        listener(STARTED)
        listener(RoundFinished(3, 2.0, (), {"a": SHARING, "b": SILENT}))
        listener(RoundFinished(4, 2.0, (1,), {"b": SILENT}))
    assert capsys.readouterr().out.splitlines() == [
        "6 sites in 2 cohorts, 10 rounds.",
        "Round  3/10    2.0 s  loss 0.500  validation 0.750  highest epsilon 1.50  "
        "3/4 sums accepted",
        "Round  4/10    2.0 s  2/2 sums accepted  no sum from cohort 1",
    ]


@pytest.mark.parametrize("events", [[], [STARTED]])
def test_only_a_study_that_has_begun_is_offered_a_resume(events):
    with pytest.raises(RunError) as caught, watching(Path("out")) as listener:
        for event in events:
            listener(event)
        raise RunError("stopped.")
    assert ("--resume" in "".join(getattr(caught.value, "__notes__", []))) == bool(events)


def test_board_of_sixty_sites_fits_the_screen_and_shows_the_absent_one():
    names = [f"site-{i}" for i in range(60)]
    console = Console(width=80, height=24)
    board = Board(console)
    board(Started(tuple(zip(*[iter(names)] * 3, strict=True)), 10, 0))
    board(RoundStarted(1))
    board(SiteProgress("site-59", "absent"))
    board(RoundFinished(1, 2.0, (19,), dict.fromkeys(names[:59], SHARING)))
    with console.capture() as drawn:
        console.print(board)
    lines = drawn.get().splitlines()
    assert len(lines) < 24
    assert any(line.split()[:3] == ["site-59", "19", "absent"] for line in lines)
    assert any("0.750" in line and "1.50" in line for line in lines)


def test_closing_table_averages_only_the_scores_that_sites_share(capsys):
    sites = {
        "a": SiteSummary(status="finished", rounds=2, metrics={"dice": 0.9}),
        "b": SiteSummary(status="capped", rounds=1, metrics={"dice": 0.7}),
        "c": SiteSummary(status="finished", rounds=2),
    }
    print_summary(Summary(rounds_completed=2, rounds=2, seconds=75, sites=sites))
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.splitlines()]
    assert ["mean", "0.800"] in rows
    assert ["b", "capped", "1", "0.700"] in [row[:4] for row in rows]
    assert "epsilon" not in printed
    assert "2 of 2 rounds in 1 min 15 s." in printed
