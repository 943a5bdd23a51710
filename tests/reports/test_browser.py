"""The pages as Chromium shows and prints them."""

import os
import re
import shutil
import subprocess

import pytest

from secure_fl.config.about import AboutConfig
from tests.audit.kit import DP, HOSTILE, Page, audit, plan, private_study
from tests.federation.harness import Rig
from tests.studies import tiny_study

PAGES = ("plan.html", "audit.html", "report.html")
FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-pdf-header-footer",
)


@pytest.fixture
def chromium(tmp_path):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("chromium is not on PATH")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []

    def run(option, page):
        profile = f"--user-data-dir={tmp_path / 'profile'}"
        arguments = [program, *FLAGS, *as_root, profile, option, page.as_uri()]
        return subprocess.run(arguments, capture_output=True, check=True, timeout=180).stdout

    return run


def sheets(chromium, page, style=""):
    """How many a page is printed on."""
    styled, pdf = page.with_name("styled.html"), page.with_suffix(".pdf")
    styled.write_text(page.read_text("utf-8").replace("</style>", f"{style}</style>"), "utf-8")
    chromium(f"--print-to-pdf={pdf}", styled)
    return len(re.findall(rb"/Type\s*/Page\b", pdf.read_bytes()))


def assert_inert(name, page):
    assert not {"script", "img", "link", "iframe", "object", "a"} & set(page.tags)
    assert not [each for each in page.attributes if each.startswith(("on", "src", "href"))]
    assert "\u202e" not in page.text
    assert (HOSTILE in page.text) == (name != "audit.html")


def test_pages_fetch_nothing_and_users_text_stays_text(private):
    plan(private_study(), private)
    result = audit(private)
    for name in PAGES:
        assert_inert(name, result.page(name))
        source = (private / name).read_text("utf-8")
        assert not re.search(r'url\((?!#)|href="(?!#)|@import|https?:', source)


def test_browser_shows_and_prints_each_page(private, chromium):
    plan(private_study(), private)
    audit(private)
    for name, words in zip(PAGES, ("Approval", "records verify", "Learning curves"), strict=True):
        page = Page(chromium("--dump-dom", private / name).decode())
        assert words in page.text
        assert_inert(name, page)
        assert 2 <= sheets(chromium, private / name) <= 6


def test_first_page_fits_one_sheet_however_much_there_is_to_say(rough, real, tmp_path, chromium):
    names = [
        f"{letter}-university-hospital-department-of-diagnostic-radiology" for letter in "abcd"
    ]
    at = {index: {"name": name} for index, name in enumerate(names)}
    at[0] |= {"dp": DP | {"epsilon": 500, "each_image_is_a_patient": True}, "fault": "nan"}
    at[1] |= {"dp": DP}
    config = tiny_study(
        4,
        at=at,
        rounds=1,
        classes=[f"{n} {'a structure with a long name ' * 5}." for n in range(12)],
        cohort_size=2,
        allow_peer_visibility=True,
        screening="none",
        about=dict.fromkeys(AboutConfig.model_fields, "University Hospital of the North, " * 5),
    )
    wordy = tmp_path / "wordy"
    Rig(wordy).simulate(config)
    plan(config, wordy)
    (wordy / "sites" / names[3] / "journal.head").unlink()
    for folder in (wordy, rough):
        assert "on the next page" in audit(folder).page().text
    home, short = real.at("site-a").parents[1], tmp_path / "short"
    audit(home)
    plan(private_study(), short)
    # The shorter of the two papers, with a wide fallback font.
    only_front = ".front ~ * { display: none } @page { size: letter }"
    only_front += " body { font-family: 'DejaVu Sans', sans-serif }"
    audits = (folder / "audit.html" for folder in (wordy, rough, home))
    for page in (wordy / "plan.html", short / "plan.html", *audits):
        assert sheets(chromium, page, only_front) == 1, page
