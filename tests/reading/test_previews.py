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


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def turn(role, content):
    return {"role": role, "content": content}


ASKED = [turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "2+2?")]
SHOWN = [(each["role"], each["content"]) for each in ASKED]
PAIR = {"prompt": "a", "chosen": "b", "rejected": "c"}
THUMB = {"prompt": "a", "completion": "b", "label": False}
PLAIN = {"prompt": "a", "response": "b"}
OPENAI_PAIR = {
    "input": {"messages": ASKED},
    "preferred_output": [turn("assistant", "4")],
    "non_preferred_output": [turn("assistant", "5")],
}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (PAIR, {"feedback": "pairs"}, [("user", "a"), ("chosen", "b"), ("rejected", "c")]),
        (OPENAI_PAIR, {"feedback": "pairs"}, [*SHOWN, ("chosen", "4"), ("rejected", "5")]),
        (
            {"chosen": [*ASKED, turn("assistant", "4")], "rejected": [*ASKED, turn("assistant", "5")]},
            {"feedback": "pairs"},
            [*SHOWN, ("chosen", "4"), ("rejected", "5")],
        ),
        (
            {"chosen": "so " * 300 + "it is", "rejected": "so " * 300 + "if not"},
            {"feedback": "pairs"},
            [("text", "so " * 200 + "…"), ("chosen", "it is"), ("rejected", "if not")],
        ),
        (THUMB, {"feedback": "labels"}, [("user", "a"), ("undesirable", "b")]),
        (
            {"messages": [*ASKED, turn("assistant", "4")], "kto_tag": 1},
            {"feedback": "labels"},
            [*SHOWN, ("desirable", "4")],
        ),
        (PLAIN, {"responses": "expected"}, [("user", "a"), ("expected", "b")]),
        ({"prompt": "a"}, {"responses": "expected"}, [("user", "a")]),
        ({"messages": ASKED}, {"responses": "expected"}, SHOWN),
        ({"messages": [*ASKED, turn("assistant", "4")]}, {"responses": "expected"}, [*SHOWN, ("expected", "4")]),
    ],
)
def test_an_answer_is_shown_as_what_the_loss_takes_it_for(shown, row, options, expected):
    found = shown("a.jsonl", lines(row), **options)
    assert (found.error, found.needs_mapping, parts(found.rows[0])) == (None, False, expected)


def test_a_rejected_answer_keeps_its_tools_result(shown):
    row = PAIR | {"rejected": [CALL, turn("tool", "4"), turn("assistant", "5")]}
    roles = [role for role, _ in parts(shown("a.jsonl", lines(row), feedback="pairs").rows[0])]
    assert roles == ["user", "chosen", "rejected", "tool", "rejected"]


def test_a_pair_that_a_job_would_drop_says_why(shown):
    rows = [PAIR | {"rejected": "b"}, {"chosen": "a b", "rejected": "a b"}, {"chosen": "yes", "rejected": "no"}]
    found = shown("a.jsonl", lines(*rows), feedback="pairs")
    assert [row.problem.split()[-1] for row in found.rows] == ["same", "same", "data.columns.prompt"]
    assert found.error is None


@pytest.mark.parametrize(
    ("usual", "odd", "options", "fitting"),
    [
        (PAIR, THUMB, {"feedback": "pairs"}, '"kto"'),
        (PAIR, PLAIN, {"feedback": "pairs"}, '"cross_entropy"'),
        (THUMB, PAIR, {"feedback": "labels"}, '"dpo"'),
        (THUMB, OPENAI_PAIR, {"feedback": "labels"}, '"dpo"'),
        (THUMB, PLAIN, {"feedback": "labels"}, '"cross_entropy"'),
        (PLAIN, OPENAI_PAIR, {}, '"dpo"'),
        (PLAIN, THUMB, {}, '"kto"'),
        (PLAIN, PAIR, {"responses": "expected"}, '"dpo"'),
    ],
)
@pytest.mark.parametrize("before", [0, 5])
def test_one_row_of_the_wrong_kind_names_the_loss_that_fits(shown, usual, odd, options, fitting, before):
    found = shown("a.jsonl", lines(*[usual] * before, odd), **options)
    assert found.error.startswith(f"line {before + 1}: ")
    assert (fitting in found.error, found.needs_mapping) == (True, False)


def test_a_table_of_preferences_with_other_names_offers_its_columns(shown):
    table = b"Ask,Good,Bad\na,b,c\n"
    assert shown("a.csv", table, feedback="pairs").needs_mapping
    columns = {"prompt": "Ask", "chosen": "Good", "rejected": "Bad"}
    mapped = shown("a.csv", table, feedback="pairs", columns=columns)
    assert (mapped.error, parts(mapped.rows[0])) == (None, [("user", "a"), ("chosen", "b"), ("rejected", "c")])
