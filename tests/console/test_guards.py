"""What the console refuses: strangers, other pages, other names, and files that it never offers."""

import gc
import io
import os
import re
import sys
import zipfile

import psutil
import pytest
import requests

import secure_fl
from secure_fl.console.routes import COORDINATOR, SITE
from secure_fl.crypto.identity import Identity
from secure_fl.storage.home import site_home
from tests.audit.kit import HOSTILE, PATIENT, Page
from tests.console.kit import Visitor, contents, propose, state_of
from tests.federation.harness import write_images

TITLE = "A confidential title"


@pytest.fixture
def proposed(stack):
    study = propose(about={"title": TITLE})
    secure_fl.save_dataset("scans", site="north", data="phantom:0:8")
    return Visitor(stack, site_home("north")), study


def test_a_request_that_fails_any_check_changes_and_reveals_nothing(proposed):
    visitor, study = proposed
    guard, form = visitor.guard, visitor.approval_form(study) | {"name": "x", "data": "phantom:1"}
    cookie, own = dict(visitor.session.cookies), {"Origin": guard.origin}
    strangers = [
        ({}, own),
        (dict.fromkeys(cookie, "guessed"), own),
        (dict.fromkeys(cookie, ""), own),
        (cookie, {"Origin": "http://elsewhere.invalid"}),
        (cookie, {"Origin": f"http://127.0.0.1:{guard.port + 1}"}),
        (cookie, {"Origin": "null"}),
        (cookie, own | {"Sec-Fetch-Site": "same-site"}),
        (cookie, own | {"Sec-Fetch-Site": "cross-site"}),
        (cookie, own | {"Host": f"rebound.invalid:{guard.port}"}),
        (cookie, {"Host": "rebound.invalid", "Origin": "http://rebound.invalid"}),
    ]
    parts = {"study": study.hash, "dataset": "scans", "run": "none", "file": "audit.html"}
    pages = [key.format(**parts).split(" ") for key in (*SITE, *COORDINATOR, "GET no-such-page")]
    before, answers = contents(site_home("north")), set()

    def ask(method, url, cookies, headers):
        answer = requests.request(method, url, data=form, cookies=cookies, headers=headers)
        answers.add((answer.status_code, answer.text, answer.headers.get("Set-Cookie")))

    for cookies, headers in strangers:
        for method, page in pages:
            ask(method, visitor.base + page, cookies, headers)
        ask("GET", guard.link if cookies is cookie else f"{guard.link}x", cookies, headers)
    for method, page in pages:
        ask("POST" if method == "POST" else "PUT", visitor.base + page, cookie, {})
    ask("GET", f"{guard.origin}/?secret=%ff%00", {}, {})

    ((status, text, new_cookie),) = answers
    assert (status, new_cookie) == (403, None)
    assert not [secret for secret in (TITLE, "north", guard.root) if secret in text]
    assert contents(site_home("north")) == before
    assert "You have approved" in visitor.post(f"studies/{study.hash}/approve", **form)


def test_the_secret_leaves_the_address_and_its_cookie_reaches_no_other_server(proposed):
    guard = proposed[0].guard
    welcome = requests.get(guard.link, allow_redirects=False)
    assert welcome.headers["Location"] == guard.root
    for part in ("HttpOnly", "SameSite=Strict", f"Path={guard.root}"):
        assert part in welcome.headers["Set-Cookie"]
    page = proposed[0].get()
    assert guard.link.partition("=")[2] not in page.text + page.url
    assert page.headers["Cache-Control"] == "no-store"
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]


def test_the_link_on_a_browsers_command_line_works_once(proposed):
    link = proposed[0].guard.single_use_link()
    assert [requests.get(link).status_code for _ in range(2)] == [200, 403]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says whose a connection is")
def test_another_user_who_reads_that_link_can_neither_use_it_nor_use_it_up(proposed, monkeypatch):
    link, other = proposed[0].guard.single_use_link(), os.geteuid() + 1
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: other)
        assert requests.get(link, allow_redirects=False).status_code == 403
    assert requests.get(link).status_code == 200


def test_it_listens_on_loopback_only(proposed):
    sockets = psutil.Process().net_connections()
    own = [each.laddr for each in sockets if each.laddr.port == proposed[0].guard.port]
    assert {address.ip for address in own} == {"127.0.0.1"}


def test_no_key_outlives_the_action_that_needed_it(stack):
    def keys():
        return {id(each) for each in gc.get_objects() if type(each) is Identity}

    study = propose()
    secure_fl.save_dataset("scans", site="north", data="phantom:0:8")
    before, visitor = keys(), Visitor(stack, site_home("north"))
    form = visitor.approval_form(study)
    assert "was not approved" in visitor.post(
        f"studies/{study.hash}/approve", **form | {"phrase": "wrong"}
    )
    assert "You have approved" in visitor.post(f"studies/{study.hash}/approve", **form)
    gc.collect()
    assert keys() <= before


def test_only_offered_files_are_served_and_no_link_is_followed(stack, real):
    run = real.at("site-a")
    key = run.parents[1] / "identity.key"
    visitor, files = Visitor(stack, key.parent), f"runs/{run.name}/files/"
    (run / "model").mkdir(exist_ok=True)
    (run / "model" / "card.txt").write_text("offered")
    (run / "model" / "key.txt").symlink_to(key)
    (run / "model" / "home").symlink_to(key.parent)
    (run / "audit.html").symlink_to(key)
    (run / "global").symlink_to(key.parent)
    names = ["audit.html", "global.zip", "record.json", "data.json", "checkpoints.zip", "model"]
    names += ["..%2f..%2fidentity.key", "%2e%2e/%2e%2e/identity.key", "model%2fcard.txt", "%00"]
    for page in [*(files + name for name in names), "runs/%2e%2e/files/identity.key", "site.log"]:
        answer = visitor.get(page)
        assert (answer.status_code, "PRIVATE KEY" in answer.text) == (404, False), page
    with zipfile.ZipFile(io.BytesIO(visitor.get(f"{files}model.zip").content)) as archive:
        held = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    assert held["card.txt"] == b"offered"
    assert not [name for name in held if name.startswith(("key", "home"))]

    (run / "report.html").write_text("<script>fetch('../../..')</script>")
    policy = visitor.get(f"{files}report.html").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "script-src" not in policy
    assert "form-action 'none'" in policy


def test_a_proposal_runs_no_code_and_reads_no_data_on_any_page(stack, tmp_path, monkeypatch):
    (tmp_path / "proposed_code.py").write_text("open('ran', 'w')\ndef make(): ...")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    data = write_images(tmp_path / "images", [f"{PATIENT}-{n}" for n in range(8)])
    study = propose(model={"backbone": "proposed_code:make"}, dp=None)
    secure_fl.save_dataset("scans", site="north", data=data)
    visitor, opened, watching = Visitor(stack, site_home("north")), [], [True]
    stack.callback(watching.clear)
    sys.addaudithook(lambda event, args: watching and event == "open" and opened.append(args[0]))

    at = f"studies/{study.hash}"
    for page in ("", at, f"{at}/plan", "datasets", "datasets/scans", "privacy"):
        assert visitor.get(page).ok, page
    assert "A study's own program code not allowed proposed_code:make" in visitor.text(at)
    assert "Nothing here" in visitor.post(f"datasets/scans/check/{study.hash}")
    assert "was not approved" in visitor.post(f"{at}/approve", **visitor.approval_form(study))

    assert any("policy.yaml" in str(path) for path in opened)
    assert not [path for path in opened if re.search(r"proposed_code|/images/", str(path))]
    assert not (tmp_path / "ran").exists() and "proposed_code" not in sys.modules
    assert state_of(study.hash).state == "proposed"


def test_a_strangers_text_stays_text_and_nothing_is_fetched_from_outside(stack):
    about = dict.fromkeys(("title", "purpose", "coordinator"), f'">{HOSTILE}\u202e')
    study = propose(about=about, classes=["background", HOSTILE])
    visitor = Visitor(stack, site_home("north"))
    typed = {"name": f'">{HOSTILE}', "data": f"/{HOSTILE}"}
    refused = visitor.session.post(
        f"{visitor.base}datasets", typed, headers={"Origin": visitor.guard.origin}
    )
    for answer in (visitor.get(), visitor.get(f"studies/{study.hash}"), refused):
        page = Page(answer.text)
        assert HOSTILE in page.text and "\u202e" not in answer.text
        assert list(page.tags).count("script") == 1 and "img" not in page.tags
        assert not [name for name in page.attributes if name.startswith("on")]
        for address in re.findall(r' (?:src|href|action)="([^"]*)"', answer.text):
            assert address.startswith((visitor.guard.root, "#", "data:,"))
