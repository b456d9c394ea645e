"""What a preview says of a file's first rows."""

import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tuneyard.reading.previews.first_rows import CutShortError, preview
from tuneyard.reading.previews.messages import PreviewOptions, PreviewRequest

ROWS = [{"Subject": "Café, or\ntea?", "Team": "007"}, {"Subject": "b", "Team": "c"}]
CSV = 'Subject,Team\n"Café, or\ntea?",007\nb,c\n'
MAPPING = {"prompt": "About: {subject}", "response": "team"}


def workbook():
    book, file = openpyxl.Workbook(), io.BytesIO()
    for cells in (["Tickets"], list(ROWS[0]), *(list(row.values()) for row in ROWS)):
        book.active.append(cells)
    book.save(file)
    return file.getvalue()


def parquet():
    pq.write_table(pa.Table.from_pylist(ROWS), file := io.BytesIO())
    return file.getvalue()


SAVED = {
    "a.csv": CSV.encode("utf-8-sig"),
    "titled.csv": f"Tickets, March, all\n\n{CSV}".encode(),
    "excel.csv": 'sep=;\r\nSubject;Team\r\n"Café, or\ntea?";007\r\nb;c\r\n'.encode("utf-16"),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "envelope.json": json.dumps({"data": ROWS}, indent=2).encode(),
    "no-ending": "\n".join(map(json.dumps, ROWS)).encode(),
    "a.xlsx": workbook(),
    "a.parquet": parquet(),
}


@pytest.fixture
def shown(tmp_path):
    def shown(name, content, is_whole=True, **options):
        (tmp_path / name).write_bytes(content)
        return preview(PreviewRequest(path=tmp_path / name, is_whole=is_whole, options=PreviewOptions(**options)))

    return shown


def parts(row):
    return [(part.role, part.content) for part in row.example]


@pytest.mark.parametrize("name", SAVED)
def test_columns_are_offered_with_no_mapping_a_wrong_one_or_the_right_one(shown, name):
    unmapped, wrong, right = (
        shown(name, SAVED[name], columns=columns) for columns in ({}, MAPPING | {"response": "label"}, MAPPING)
    )
    for each in (unmapped, wrong, right):
        assert [dict(zip(each.columns, row.cells, strict=True)) for row in each.rows] == ROWS
    assert all(row.problem and not row.example for row in unmapped.rows + wrong.rows)
    assert [(each.part, each.column) for each in unmapped.missing + wrong.missing] == [("response", "label")]
    assert [each.needs_mapping for each in (unmapped, wrong, right)] == [True, True, False]
    assert (right.error, right.missing) == (None, [])
    assert parts(right.rows[0]) == [("user", "About: Café, or\ntea?"), ("assistant", "007")]


def test_the_keys_that_change_how_a_job_reads_change_the_preview(shown):
    latin = "prompt\ncafé\n".encode("cp1252")
    assert "is not valid UTF-8 in line 2" in shown("a.csv", latin).error
    row = shown("a.csv", latin, encoding="cp1252", responses="optional", system="Be brief.").rows[0]
    assert parts(row) == [("system", "Be brief."), ("user", "café")]
    for options, first in (({}, "a\nb"), ({"split_text_by": "line"}, "a"), ({"text_mode": "blocks"}, "a\nb\n\nc")):
        assert parts(shown("a.txt", b"a\nb\n\nc\n", **options).rows[0]) == [("text", first)]
    rivals, grader = b"prompt,response,label\na,b,0\n", {"type": "exact_match", "reference": "{{item.label}}"}
    assert [bool(shown("a.csv", rivals, graders=each).rows[0].problem) for each in ([], [grader])] == [True, False]
    numbered = shown("a.csv", b"id,text\n1,a\n").rows[0]
    assert (numbered.ignored_columns, numbered.notes) == (["id"], [])
    assert "has no sheet 'Old'" in shown("a.xlsx", SAVED["a.xlsx"], sheet="Old").error
    assert shown("a.csv", b"prompt,response\n").error == "has no rows"


def test_a_broken_row_says_why_and_a_long_text_is_cut(shown):
    lines = [json.dumps({"text": "x" * 1000}), "{broken", json.dumps({"text": "\ud800"})]
    found = shown("a.jsonl", "\n".join(lines).encode())
    long, broken, half = found.rows
    assert parts(long) == [("text", "x" * 600 + "…")]
    assert (broken.line, "not valid JSON" in broken.problem, "not valid Unicode" in half.problem) == (2, True, True)
    assert json.loads(found.model_dump_json())["rows"][2]["cells"] == ["?"]


@pytest.mark.parametrize("name", ["a.csv", "envelope.json", "a.csv.gz", "a.parquet", "a.xlsx"])
def test_a_file_is_not_blamed_for_the_end_that_was_not_fetched(shown, name):
    with pytest.raises(CutShortError):
        shown(name, SAVED[name][:-9], is_whole=False, columns=MAPPING)
