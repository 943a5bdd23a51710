import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_fl.config.text import fold_id
from secure_fl.data.cases import Concerns
from secure_fl.data.layouts import table
from secure_fl.data.layouts.recognise import Wanted, list_cases
from tests.data.files import concerns, load, manifest, paired, save, scene

HEADER = "image,label,patient,split\n"
ROWS = (
    "images/a.png,labels/a.png,007,train\n"
    "images/m\u00fcller 2.png,labels/m\u00fcller 2.png,M\u00fcller,val\n"
    "images/c.png,labels/c.png,p3,test\n"
)
CLEAN = HEADER + ROWS


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for kind in ("images", "labels"):
        (folder / kind).mkdir()
        for name in ("a", "m\u00fcller 2", "c"):
            (folder / kind / f"{name}.png").touch()

    def read(content):
        (folder / "m.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        concerns = Concerns()
        cases = list_cases(folder / "m.csv", Wanted("segmentation", 2), concerns).cases
        rows = [
            (c.name, c.images, c.masks[0].path, fold_id(c.patient or ""), c.side) for c in cases
        ]
        return rows, concerns.problems

    return read


def each_line(change, text=CLEAN):
    return "".join(change(line) + "\n" for line in text.splitlines())


RESAVED = {
    **{
        encoding: CLEAN.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    **{f"separator {s!r}": CLEAN.replace(",", s) for s in (";", "\t", "|", " , ")},
    **{f"line end {end!r}": CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", ",,\n")},
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Lung study, 2024\nExported by the archive\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "comments": "# image,label\n" + HEADER + "# first batch\n" + ROWS,
    "commented row": CLEAN + "#images/x.png,labels/x.png,p9,test\n",
    "header twice": CLEAN + HEADER,
    "upper case": CLEAN.upper(),
    "backslashes": CLEAN.replace("/", "\\"),
    "dot slash": CLEAN.replace("images/", "./images/"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "invisible spaces": CLEAN.replace(",", "\u00a0\u200b,"),
    "quotes": each_line(lambda line: '"' + line.replace(",", '", "') + '"'),
    "columns reversed": each_line(lambda line: ",".join(line.split(",")[::-1])),
    "index column": "," + HEADER + each_line(lambda line: "0," + line, ROWS),
    "notes column": HEADER[:-1] + ",notes\n" + ROWS.replace("train", 'train,"two\nlines, here"'),
    "other names": "File name,Mask,Patient ID,Set\n" + ROWS.replace(",val", ",Validation"),
    "zeros lost": CLEAN.replace("007", "7.0"),
    "zeros kept": CLEAN.replace("007", '="007"'),
    "markdown": each_line(lambda line: f"|{line.replace(',', '|')}|", HEADER + "-,-,-,-\n" + ROWS),
}


@pytest.mark.parametrize("name", RESAVED)
def test_a_resaved_manifest_gives_the_clean_result(read, name):
    rows, problems = read(CLEAN)
    assert len(rows) == 3
    assert all(row[1][0].exists() and row[2].exists() for row in rows)
    assert read(RESAVED[name]) == (rows, problems) == (rows, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "lists no images"),
        (ROWS, "no header with the columns"),
        (ROWS + CLEAN, "line 1 lists an image above the header"),
        (CLEAN.replace("patient", "pateint"), "is the column 'pateint' `patient`?"),
        (CLEAN.replace("split", "spilt"), "is the column 'spilt' `split`?"),
        (CLEAN.replace("split", "Patient"), "could each be `patient`"),
        (CLEAN.replace("split", "image_3"), "out of sequence"),
        (CLEAN.replace("p3", ""), "line 4: has nothing under 'patient'"),
        (CLEAN.replace("p3", "N/A"), "line 4: has 'N/A' for a patient"),
        (CLEAN.replace("p3", "1.23E+11"), "rounded by a spreadsheet"),
        (CLEAN.replace("p3", "\x1b[32mp3"), "control character"),
        (CLEAN.replace("p3", "Doe, Jane"), "line 4: has more cells than the header"),
        (CLEAN.replace("007", '"007'), "line 2: opens a quote"),
        (CLEAN.replace(",val", ",holdout"), "line 3: has the split 'holdout'"),
        (CLEAN.replace(",val", ""), "line 3: has nothing under 'split'"),
        (CLEAN + "Total,3\n", "line 5"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\x81", "not plain text"),
    ],
)
def test_an_ambiguous_manifest_gets_a_message_that_names_the_cause(read, content, message):
    assert message in read(content)[1][0]


def test_a_comment_column_that_never_closes_its_quote_does_not_swallow_the_other_rows(read):
    content = HEADER[:-1] + ",notes\n" + ROWS.replace("train", 'train,"see chart')
    assert "quote" in read(content)[1][0]


@given(st.integers(0, len(CLEAN)), st.integers(0, 3), st.text(',;"\n\r\t\\/#\0 =a.', max_size=3))
def test_no_damage_to_a_manifest_causes_a_crash(read, position, cut, inserted):
    rows, problems = read(CLEAN[:position] + inserted + CLEAN[position + cut :])
    assert rows or problems


def test_a_manifest_past_the_limits_is_refused_before_its_rows_are_read(read, monkeypatch):
    (problem,) = read(HEADER + "a,b,c,d\n" * 1_000_200)[1]
    assert "past the limit of 1,000,000 rows" in problem
    monkeypatch.setattr(table, "MAX_BYTES", 50)
    assert "past the limit" in read(CLEAN)[1][0]


def test_numbered_image_columns_are_channels(tmp_path):
    paired(tmp_path, 3)
    for number in range(3):
        save(tmp_path / f"second/{number}.png", 255 - scene(number)[0])
    rows = [f"second/{n}.png,labels/c{n}.png,images/c{n}.png" for n in range(3)]
    (tmp_path / "manifest.csv").write_text("\n".join(["image_2,label,image", *rows]))
    sample = load(tmp_path, channels=2).train.samples[0]
    assert ((sample.image[0] > 0.5) == sample.label).all()
    assert ((sample.image[1] < 0.5) == sample.label).all()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_table_that_is_mostly_umlauts_is_read(read, encoding):
    rows = "".join(f"äöüß{n}.png,äöüß{n}.png,ÅÄÖ,val\n" for n in range(40))
    cases, problems = read((HEADER + rows).encode(encoding))
    assert (problems, len(cases), cases[0][3]) == ([], 40, "åäö")


@pytest.mark.parametrize(
    ("encoding", "name", "shown"),
    [("cp1250", "Paweł", "'Pawe³'"), ("shift_jis", "田", "'“c'"), ("cp1252", "Søren", "'Søren'")],
)
def test_a_table_in_a_code_page_shows_how_it_was_read(encoding, name, shown, tmp_path):
    path = manifest(paired(tmp_path, 3), [(0, name), (1, "p1"), (2, "p2")], "image,label,patient")
    assert concerns(path).warnings == []
    path.write_bytes(path.read_bytes().decode().encode(encoding))
    (warning,) = concerns(path).warnings
    assert shown in warning and "save it as CSV in UTF-8" in warning


@pytest.mark.parametrize(("encoding", "name"), [("cp1250", "Šťastný"), ("shift_jis", "佐藤")])
def test_a_table_that_cannot_be_windows_1252_is_refused(read, encoding, name):
    _, (problem,) = read(f"{HEADER}a.png,a.png,{name},val\n".encode(encoding))
    assert "Save it as CSV in UTF-8" in problem


def test_one_row_past_the_limit_is_refused_before_any_is_parsed(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_CASES", 3)
    assert read("A title\n\n" + CLEAN + ",,,\n\n")[1] == []
    cases, (problem,) = read(CLEAN + "images/a.png,labels/a.png,p4,val\n")
    assert not cases and "past the limit of 3 rows" in problem


def test_many_problems_of_a_kind_are_counted_and_do_not_hide_another(tmp_path):
    rows = [(n, f"p{n}", "train") for n in range(300)] + [(0, "p0", "other")] * 50
    save(paired(tmp_path, 3) / "labels/c1.png", scene(1, (5, 5))[1])
    problems = "\n".join(concerns(manifest(tmp_path, rows)).problems)
    assert problems.count("There are 297 such") == 2 and "There are 50 such" in problems
    assert "is 5 x 5" in problems and len(problems) < 3000


@pytest.mark.parametrize(
    ("patient", "warned"),
    [('"1,000"', True), ("1 234", True), ("1.000", True), ("1.001", True), ("101.003", False)],
)
def test_an_id_that_a_spreadsheet_grouped_in_thousands_is_named(patient, warned, tmp_path):
    rows = enumerate([patient, "1001", "1002"])
    found = concerns(manifest(paired(tmp_path, 3), rows, "image,label,patient"))
    assert any("grouped in thousands" in text for text in found.warnings) == warned
