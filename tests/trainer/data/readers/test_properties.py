"""Readers give back what was written, and fail on anything else only in their own ways."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.trainer.data.samples import jsonl, numbered_pairs
from tuneyard.core.spec import Columns
from tuneyard.reading.readers import json_rows
from tuneyard.reading.readers.formats import ReadOptions, read_file
from tuneyard.reading.records import BadFileError, Chat, Text, Tokens, UnusableRowError
from tuneyard.reading.report import FileReport
from tuneyard.reading.rows.columns import USUAL_NAMES
from tuneyard.reading.rows.shapes import Shapes

SHAPES = Shapes(Columns(), vocab_size=100)
quick = settings(max_examples=80, derandomize=True, database=None, deadline=None)

cells = st.text('ab07 é語😀,;|\t\n"\\{}[]:\u2028', min_size=1, max_size=12).filter(str.strip)
pairs = st.lists(st.fixed_dictionaries({"prompt": cells, "response": cells}), min_size=1, max_size=5)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
keys = st.sampled_from(
    [names[0] for names in USUAL_NAMES.values()]
    + ["role", "content", "weight", "tool_calls", "function", "name", "arguments", "input_ids", "labels", "history"]
    + ["type", "parts", "tool_use", "tool_result", "chosen", "label", "chat_template_kwargs"]
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["user", "assistant", "", "[", "[1]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
    max_leaves=12,
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("properties") / "data"

    def rows(content, suffix, unit="paragraph"):
        path.write_bytes(content)
        options = ReadOptions(None, None, unit, False, SHAPES.is_header)
        return list(read_file(path, suffix, options, FileReport(source="", format=""), lambda _: None))

    return rows


@quick
@given(pairs, encodings, line_ends, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_tables(read, rows, encoding, line_end, delimiter, quoting):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["prompt", "response"], delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    assert [row.value for row in read(text.getvalue().replace("\n", line_end).encode(encoding), ".csv")] == rows


@quick
@given(pairs, encodings, line_ends, st.sampled_from(["lines", "array", "joined"]), st.sampled_from([None, 0, 2]))
def test_json(read, rows, encoding, line_end, layout, indent):
    text = {
        "lines": jsonl(rows),
        "array": json.dumps(rows, indent=indent),
        "joined": "\n".join(json.dumps(row, indent=indent) for row in rows),
    }[layout]
    with pytest.MonkeyPatch.context() as patch:
        # Small blocks put the buffer's end inside every kind of token.
        patch.setattr(json_rows, "_BLOCK", 3)
        assert [row.value for row in read(text.replace("\n", line_end).encode(encoding), ".json")] == rows


@quick
@given(st.lists(st.text("ab é.", max_size=5), max_size=8), encodings, line_ends, st.sampled_from(["paragraph", "line"]))
def test_text_keeps_every_line_that_is_not_blank(read, lines, encoding, line_end, unit):
    rows = read(line_end.join(lines).encode(encoding), ".txt", unit)
    found = [(row.line + offset, line) for row in rows for offset, line in enumerate(row.value.text.split("\n"))]
    assert found == [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def _parquet():
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(numbered_pairs(3)), buffer)
    return buffer.getvalue()


INTACT = [
    (jsonl(numbered_pairs(3)).encode(), ".jsonl"),
    (json.dumps(numbered_pairs(3), indent=1).encode("utf-16"), ".json"),
    (json.dumps({"data": numbered_pairs(3)}).encode(), ".json"),
    (b'prompt,response\n"a,\nb",c\nd,e\n', ".csv"),
    (_parquet(), ".parquet"),
]


@settings(quick, max_examples=300)
@given(st.sampled_from(INTACT), st.floats(0, 1), st.integers(0, 20), st.binary(max_size=6))
def test_a_damaged_file_gives_rows_in_order_or_an_error(read, sample, share, removed, inserted):
    content, suffix = sample
    place = int(share * len(content))
    try:
        lines = [row.line for row in read(content[:place] + inserted + content[place + removed :], suffix)]
    except BadFileError:
        return
    assert lines == sorted(lines)


@settings(quick, max_examples=200)
@given(st.dictionaries(keys, anything, max_size=3) | st.builds(lambda turns: {"messages": turns}, st.lists(anything)))
def test_any_object_is_a_record_or_a_broken_row(value):
    try:
        record = SHAPES.read(value, [])
    except UnusableRowError:
        return
    assert isinstance(record, Chat | Text | Tokens)
