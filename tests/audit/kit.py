"""Running the commands, reading their pages, and tampering with records."""

import json
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path

from secure_fl.audit.evidence import gather
from secure_fl.audit.verify import verify
from secure_fl.cli.main import main
from secure_fl.storage.chain import Journal
from secure_fl.storage.home import load_identity
from secure_fl.storage.journal import read_journal
from tests.studies import tiny_study

HOSTILE = '<script>alert(1)</script><img src=x onerror="alert(2)">{{7*7}}'
PATIENT = "Mustermann"
DP = {"epsilon": 1, "steps": 1, "sample_rate": 0.75}


def private_study(**settings):
    usual = {"rounds": 3, "dp": DP, "classes": ["background", HOSTILE, "\u202eliver"]}
    return tiny_study(6, at={5: {"dp": DP | {"epsilon": 3}}}, **usual | settings)


def command(*arguments):
    return main([str(argument) for argument in arguments])


def plan(config, out):
    out.mkdir(parents=True, exist_ok=True)
    (out / "study.yaml").write_text(config.model_dump_json())
    assert command("plan", out / "study.yaml", "--out", out) == 0
    return json.loads((out / "plan.json").read_text())


@dataclass
class Audited:
    exit: int
    json: dict
    folder: Path

    def __getitem__(self, key):
        return self.json[key]

    def found(self, level):
        """The findings of a level: each code with its texts."""
        texts = {}
        for finding in self["findings"]:
            if finding["level"] == level:
                texts[finding["code"]] = texts.get(finding["code"], "") + finding["text"]
        return texts

    @property
    def outcomes(self):
        return {check["name"]: check["outcome"] for check in self["checks"]}

    @property
    def rows(self):
        return {row["what"]: row for row in self["planned_and_actual"]}

    def page(self, name="audit.html"):
        return Page((self.folder / name).read_text("utf-8"))


def audit(folder, *options, leakage=False):
    code = command("audit", folder, *options, *([] if leakage else ["--no-leakage"]))
    return Audited(code, json.loads((folder / "audit.json").read_text("utf-8")), folder)


def verified(folder):
    """The audit of one run, without drawing its pages."""
    result = verify(gather(folder))
    return Audited(int(not result.passed), result.model_dump(mode="json"), folder)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self._texts = [], set(), []
        self.feed(source)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        if self.lasttag != "style":
            self._texts.append(data)


def rewrite(folder, change):
    """What a party can do with its own key: sign another journal. `change` edits or drops lines."""
    entries = [(entry.event, dict(entry.fields)) for entry in read_journal(folder)]
    for name in ("journal.jsonl", "journal.head"):
        (folder / name).unlink()
    journal = Journal(folder, load_identity(folder))
    for event, fields in entries:
        if change(event, fields) != "drop":
            journal.record(event, **fields)
    journal.sync()
