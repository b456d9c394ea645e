"""The same examples give the same tokens, however they were saved."""

import bz2
import gzip
import json
import lzma
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.trainer.data.samples import WITH_TOOLS, assistant, chat, jsonl, numbered_pairs, pair, reasons, targets, user
from tuneyard.core.errors import ErrorCode
from tuneyard.reading.readers.decoding import HEAD_CHARACTERS, MAX_ROW_CHARACTERS

ROWS = [pair("Café, or “tea”?", "007"), pair("Two\nlines; one cell", 'Say "NA"'), pair("NA", "1.50")]
JSONL = jsonl(ROWS)
CSV = 'prompt,response\n"Café, or “tea”?",007\n"Two\nlines; one cell","Say ""NA"""\nNA,1.50\n'
SEMICOLONS = 'prompt;response\nCafé, or “tea”?;007\n"Two\nlines; one cell";"Say ""NA"""\nNA;1.50\n'

SAVED = {
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n"),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "minified.json": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "envelope.json": json.dumps({"version": 2, "data": ROWS, "count": 3}, indent=1),
    "extra-keys.jsonl": jsonl([row | {"id": extra} for row, extra in zip(ROWS, [1, "b", {"c": []}], strict=True)]),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.csv.bz2": bz2.compress(CSV.encode()),
    "no-ending": lzma.compress(JSONL.encode()),
    "json.txt": JSONL,
    "table.txt": CSV,
    "table.jsonl": CSV,
    "crlf.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "excel.csv": f"sep=;\n{SEMICOLONS};\n;\n",
    "title.csv": f"Support answers, May\n\n{CSV}",
    "fenced.csv": f"```csv\n{CSV}```\n",
    "header.csv": CSV.replace("prompt,response", " Prompt ,RESPONSE "),
    "unicode.tsv": SEMICOLONS.replace(";", "\t").replace("lines\t", "lines;").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_another_way(bench, name):
    data = bench.rows(SAVED[name], name)
    assert data.fingerprint == bench.rows(ROWS).fingerprint
    assert (data.report.rows, targets(bench.tokenizer, data.train)) == (3, ["007<|close|>"])


def test_parquet_and_saved_datasets(bench):
    expected = bench.rows(ROWS).fingerprint
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(bench.folder / "upload")
    dataset.save_to_disk(bench.folder / "one", num_shards=2)
    datasets.DatasetDict(test=dataset.select([0]), train=dataset).save_to_disk(bench.folder / "both")
    assert {bench.prepare(name).fingerprint for name in ("upload", "one", "both", "both/train")} == {expected}
    assert len(bench.prepare("both", eval="both").eval) == 1


@pytest.mark.parametrize("as_json", [False, True])
def test_a_parquet_row_renders_as_it_does_alone(bench, as_json):
    bench.tokenizer.chat_template = WITH_TOOLS
    rows = [
        chat(user("a"), assistant("", tool_calls=[{"function": {"name": "f", "arguments": arguments}}]))
        for arguments in ({"city": "Oslo"}, {"day": 3})
    ]
    if as_json:
        features = datasets.Features(messages=datasets.List(datasets.Json()))
        datasets.Dataset.from_list(rows, features=features).to_parquet(bench.folder / "a.parquet")
    else:
        pq.write_table(pa.Table.from_pylist(rows), bench.folder / "a.parquet")
    assert bench.prepare("a.parquet").fingerprint == bench.rows(rows).fingerprint


def test_a_tab_separated_file_without_quoting(bench):
    data = bench.rows('prompt\tresponse\na\t"Yes" it is\nb\t"No\n', "a.tsv")
    assert data.fingerprint == bench.rows([pair("a", '"Yes" it is'), pair("b", '"No')]).fingerprint


def test_lines_are_those_of_the_file(bench):
    assert "a.csv, line 8: has 3 cells" in bench.error(f"Title\n\n{CSV}one,two,three\n", "a.csv")
    assert "a.json, line 6:" in bench.error(json.dumps([pair(), {"x": 1}], indent=1), "a.json")
    assert "a.json, row 2:" in bench.error(json.dumps([pair(), {"x": 1}]), "a.json")
    assert "a.jsonl, line 1:" in bench.error('{"text": "a\n{"text": "b"}\n', "a.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "q,a\n1,2\n", "data.columns"),
        ("a.csv", 'prompt,response\na,"b\nc,d\ne,f\n', "from line 2 to line 4"),
        ("a.json", '[\n{"text": "a"},\n{"text": oops}\n]', "line 3"),
        ("a.json", json.dumps(ROWS)[:-1], "where it ends"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "second list"),
        ("a.json", "[" * 100_000, "nested more than 64"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cut off"),
        ("a.parquet", b"PAR1\x15" + bytes(99), "damaged"),
        ("a.xls", b"\xd0\xcf\x11\xe0....", "save it as .xlsx"),
        ("a.jsonl", JSONL.encode("utf-16-be"), "data.encoding"),
        ("a.pkl", pickle.dumps(ROWS), "pickle"),
        ("a.bin", bytes(range(256)), "is not text"),
        ("a.txt", "Привет, мир".encode("cp1251"), "data.encoding"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_an_error_with_the_cause(bench, name, content, cause):
    message = bench.error(content, name, skip_invalid_rows=True)
    assert message.startswith(name)
    assert cause in message


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n")])
def test_an_overlong_row_is_an_error(bench, name, start):
    assert f"more than {MAX_ROW_CHARACTERS:,}" in bench.error(start + "a" * (MAX_ROW_CHARACTERS + 9), name)


def test_the_spec_settles_encoding_and_format(bench):
    russian = bench.rows("Привет, мир".encode("cp1251"), "a.txt", encoding="cp1251")
    assert russian.fingerprint == bench.rows([{"text": "Привет, мир"}]).fingerprint
    assert bench.rows(JSONL, format="text").report.shapes == {"text": 1}


@pytest.mark.parametrize("encoding", ["cp1250", "cp1252", "gbk", "utf-32"])
def test_an_encoding_is_never_guessed(bench, encoding):
    table = f"prompt,response\na,b\nc,{ {'cp1250': 'Děkuji', 'cp1252': 'Café'}.get(encoding, '你好') }\n"
    message = bench.error(table.encode(encoding), "a.csv", skip_invalid_rows=True)
    assert ("data.encoding" in message, "line 3" in message) == (True, encoding != "utf-32")
    expected = bench.rows(table, "b.csv").fingerprint
    assert bench.prepare("a.csv", encoding=encoding).fingerprint == expected
    assert bench.prepare({"source": "a.csv", "encoding": encoding}).fingerprint == expected


@pytest.mark.parametrize("text_mode", ["documents", "blocks"])
@pytest.mark.parametrize(
    ("damage", "encoding", "cause"),
    [
        (lambda text: text + b"caf\xe9\n", None, "a.txt is not valid UTF-8 in line 4;"),
        (lambda text: text + b"caf\xe9\n", "utf-8", "not valid Unicode"),
        (lambda text: gzip.compress(text)[:-12], None, "a.txt is damaged or cut off"),
    ],
    ids=["undecodable", "undecodable as stated", "cut off"],
)
def test_damage_far_into_a_text_is_named(bench, damage, encoding, cause, text_mode):
    text = b"Say hello\r\n" + b" " * 2 * HEAD_CHARACTERS + b"\r\n\r\n"
    bench.write("a.txt", damage(text))
    assert cause in bench.error(None, "a.txt", encoding=encoding, text_mode=text_mode)


def test_a_byte_order_mark_counts_before_the_spec(bench):
    assert bench.rows(JSONL.encode("utf-8-sig"), encoding="cp1250").fingerprint == bench.rows(ROWS).fingerprint


def test_bitdistillers_lines_are_joined_text(bench):
    data = bench.rows([[["The tide, and", " the boats"]], [["Name one.\n", "Green"]]], "a.json")
    assert (
        data.fingerprint == bench.rows([{"text": "The tide, and the boats"}, {"text": "Name one.\nGreen"}]).fingerprint
    )


def test_longaligns_arrays_lose_their_padding(bench):
    (folder := bench.folder / "arrays").mkdir()
    np.save(folder / "inputs.npy", [[5, 6, 0, 0], [7, 8, 9, 0]])
    np.save(folder / "labels.npy", [[-100, 6, -100, -100], [-100, -100, 9, 0]])
    same = [{"input_ids": [5, 6], "labels": [-100, 6]}, {"input_ids": [7, 8, 9, 0], "labels": [-100, -100, 9, 0]}]
    assert bench.prepare("arrays").fingerprint == bench.rows(same).fingerprint
    np.save(folder / "labels.npy", [[1, 2]])
    assert "shape" in bench.error(None, "arrays")
    np.save(folder / "labels.npy", np.array([[1], [1, 2]], dtype=object))
    assert "pickled" in bench.error(None, "arrays")


def test_a_folders_held_out_splits_are_trained_on_only_by_name(bench):
    names = ["d/latest.jsonl", "d/myTestSet.jsonl", "d/train.jsonl", "d/val/part-1.jsonl"]
    for name, row in zip(names, numbered_pairs(4), strict=True):
        bench.write(name, [row])
    report = bench.prepare("d", eval="d").report
    assert [[file.source for file in split.files] for split in (report, report.eval)] == [names[::2], names[3:]]
    assert "leaves out myTestSet.jsonl, val/part-1.jsonl" in report.warnings[0]
    assert len(bench.prepare([names[1], "d/val"]).train) == 2
    bench.write("e/test.jsonl", ROWS)
    assert "name it itself" in bench.error(None, "e")


def test_in_a_stated_encoding_a_stray_byte_breaks_only_its_row(bench):
    content = JSONL.encode() + b'{"text": "caf\xe9"}\n'
    assert reasons(bench.rows(content, encoding="utf-8", skip_invalid_rows=True).report.dropped_rows) == {
        "invalid": [4]
    }


def test_prose_is_not_taken_for_a_table_or_json(bench):
    for prose in ("Text, they said, is all\nthere is.\n", "[1] A note\n", "Content\nis king, they say\n"):
        assert bench.rows(prose, "a.txt").fingerprint == bench.rows([{"text": prose.strip()}]).fingerprint


def test_folders_and_lists_are_read_in_order(bench):
    rows = numbered_pairs(3)
    names = ["d/part-2.jsonl", "d/part-10.jsonl", "d/sub/x.json"]
    for name, row in zip(names, rows, strict=True):
        bench.write(name, [row])
    for name in ("d/README.md", "d/.hidden.jsonl", "d/logo.png"):
        bench.write(name, "no data")
    folder = bench.prepare("d")
    assert folder.fingerprint == bench.prepare(names).fingerprint == bench.rows(rows).fingerprint
    assert [file.source for file in folder.report.files] == names
    assert "README.md, logo.png" in folder.report.warnings[0]


@pytest.mark.parametrize("target", ["outside/a.jsonl", "outside"])
def test_a_link_out_of_a_folder_is_an_error(bench, target):
    bench.write("outside/a.jsonl", ROWS)
    bench.write("d/a.jsonl", ROWS)
    (bench.folder / "d/link.jsonl").symlink_to(bench.folder / target)
    assert "d/link.jsonl is a link that leads out" in bench.error(None, "d")


def test_a_saved_dataset_cannot_name_files_outside_it(bench):
    bench.write("a.jsonl", ROWS)
    bench.write("d/dataset_info.json", "{}")
    bench.write("d/state.json", json.dumps({"_data_files": [{"filename": "../a.jsonl"}]}))
    assert "lacks" in bench.error(None, "d", ErrorCode.DATA_NOT_FOUND)


def test_missing_and_empty_sources(bench):
    (bench.folder / "d").mkdir()
    assert "nope.csv does not exist" in bench.error(None, "nope.csv", ErrorCode.DATA_NOT_FOUND)
    assert "no data files" in bench.error(None, "d", ErrorCode.DATA_NOT_FOUND)
    for name, content in {"a.jsonl": "", "a.json": "[]", "a.csv": "prompt,response\n"}.items():
        assert "has no rows" in bench.error(content, name, ErrorCode.NO_TARGETS)


def test_a_stray_nul_is_text(bench):
    assert (
        bench.rows("text\nfixed width\x00\n", "a.csv").fingerprint
        == bench.rows([{"text": "fixed width\x00"}]).fingerprint
    )


@pytest.mark.parametrize("table", ["Subject,Team\nHi,a\n", "Tickets\n\nSubject;Team\nOne, two, three;a\n"])
def test_a_mapped_column_that_a_table_lacks_is_named_beside_those_that_it_has(bench, table):
    message = bench.error(table, "a.csv", columns={"prompt": "subject", "response": "label"})
    assert "has no column 'label', which data.columns.response names; its columns are 'Subject', 'Team'" in message
    assert "has no header that names" in bench.error(table, "a.csv")
