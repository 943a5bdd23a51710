"""What a coordinator gains by showing sites old positions, or only some."""

from secure_fl.federation import steps
from secure_fl.protocol.parts import Part
from secure_fl.protocol.wire import parse
from tests.gate.driver import Driver
from tests.studies import tiny_study


def layouts(uploads):
    """Pads cancel only between uploads with the same layout."""
    return {Part.of(parse(each)).place.layout for each in uploads}


def test_a_site_that_is_shown_its_mates_old_positions_is_in_no_sum_with_them():
    driver = Driver(tiny_study(rounds=4))
    driver.start("abc")
    old = driver.positions("bc")
    driver.play("abc")
    fresh = driver.positions("abc")
    _, misled = driver.train("a", old)
    _, others = driver.train("bc", fresh)
    assert len(layouts(others)) == len(layouts(misled)) == 1
    assert layouts(misled) != layouts(others)


def test_sites_that_only_test_can_neither_move_the_others_on_nor_end_their_run():
    testers = {index: {"role": "test_only"} for index in (3, 4)}
    driver = Driver(tiny_study(5, rounds=9, at=testers))
    driver.start("abcde")
    for _ in range(9):
        driver.train("de")
        driver.merge("de")
    assert [driver.ask(site, steps.Finish())[0].ending for site in "de"] == [None, None]
    driver.train("abc", driver.positions("abcde"))
    assert driver.rounds_trained("a") == [1]


def test_taking_turns_leads_no_site_more_than_four_rounds_past_the_last_sum():
    driver = Driver(tiny_study(rounds=12, training={"steps": 1}))
    driver.start("abc")
    for site in "abc" * 2:
        shown = driver.positions("abc")
        for _ in range(2):
            driver.train(site, shown)
            driver.merge(site)
    assert max(each.round for each in driver.trainings) == 4
