"""Data that is too large once unpacked."""

import bz2
import gzip
import io
import lzma
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.trainer.data.samples import jsonl
from tuneyard.core.settings import Settings

pytestmark = pytest.mark.slow

ROWS = [{"text": f"row {number}"} for number in range(10)]


def limit(bench, **settings):
    bench.limits = Settings(**settings).preparation_limits


def parquet(column):
    pq.write_table(pa.table({"text": column}), file := io.BytesIO(), compression="zstd")
    return file.getvalue()


def arrow(column):
    table, file = pa.table({"text": column}), io.BytesIO()
    with pa.ipc.new_stream(file, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return file.getvalue()


def workbook(texts, more_rows=b""):
    book, plain, packed = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for text in ["text", *texts]:
        book.active.append([text])
    book.save(plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"</sheetData>", more_rows + b"</sheetData>"))
    return packed.getvalue()


def shared(text, rows):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), [text])


@pytest.fixture
def never_tokenizes(bench):
    """Progress is first reported before any row is encoded."""
    bench.on_progress = lambda *_: pytest.fail("the limit is checked too late")


@pytest.mark.usefixtures("never_tokenizes")
def test_a_small_gzip_of_fifty_million_rows_is_an_error_by_default(bench):
    limit(bench)
    content = gzip.compress(b'{"text":"a"}\n' * 1_000_000) * 50
    assert len(content) < 2_000_000
    message = bench.error(content, "a.jsonl.gz")
    assert "more than 20,000,000 lines" in message
    assert "TUNEYARD_MAX_COMPRESSION_RATIO" in message


# With a ratio of 5, a small file may hold 10,000 rows, 200,000 lines and 10 MB.
BOMBS = {
    "a.jsonl.bz2": ("10,000 rows", lambda: bz2.compress(b'{"text":"a"}\n' * 20_000)),
    "indented.jsonl.gz": ("10,000 rows", lambda: gzip.compress(b' {"text":"a"}\r' * 20_000)),
    "one-line.json.gz": ("10,000 rows", lambda: gzip.compress(b"[" + b'{"text":"a"},' * 20_000 + b"{}]")),
    "a.csv.xz": ("10,000 rows", lambda: lzma.compress(b"text\n" + b"a\n" * 20_000)),
    "a.txt.gz": ("10,000 rows", lambda: gzip.compress(b"a\n\n" * 20_000)),
    "a.parquet": ("10,000 rows", lambda: parquet(["a"] * 20_000)),
    "nulls.arrow": ("10,000 rows", lambda: arrow(pa.nulls(10**6))),
    "a.xlsx": ("10,000 rows", lambda: workbook([], b"<row><c><v>1</v></c></row>" * 20_000)),
    "blank.txt.gz": ("200,000 lines", lambda: gzip.compress(b"\n" * 2_000_000)),
    "endless.txt.bz2": ("10,000,000 bytes", lambda: bz2.compress(b"a" * 1_000_000) * 10_000),
    "spaces.json.gz": ("10,000,000 bytes", lambda: gzip.compress(b'[{"text":"a"}' + b" " * 11_000_000 + b"]")),
    "a.parquet.gz": ("10,000,000 bytes", lambda: gzip.compress(b"PAR1\x15" + bytes(11_000_000))),
    "long.parquet": ("10,000,000 bytes", lambda: parquet(["a" * 10_000] * 2000)),
    "long.arrow": ("10,000,000 bytes", lambda: arrow(["a" * 10_000] * 2000)),
    "categories.parquet": ("10,000,000 bytes", lambda: parquet(shared("a" * 10_000, 2000))),
    "categories.arrow": ("10,000,000 bytes", lambda: arrow(shared("a" * 10_000, 2000))),
    "spaces.xlsx": ("10,000,000 bytes", lambda: workbook([], b" " * 11_000_000)),
    "shared.xlsx": ("10,000,000 bytes", lambda: workbook(["a" * 30_000] * 400)),
}


@pytest.mark.usefixtures("never_tokenizes")
@pytest.mark.parametrize("name", BOMBS)
def test_every_container_is_held_to_the_ratio(bench, name):
    limit(bench, max_compression_ratio=5)
    most, content = BOMBS[name]
    message = bench.error(content(), name)
    assert f"With {name}" in message
    assert f"more than {most}" in message


@pytest.mark.usefixtures("never_tokenizes")
def test_many_small_files_count_together_and_so_does_one_that_is_listed_again(bench):
    limit(bench, max_compression_ratio=5)
    for number in range(4):
        name = bench.write(f"parts/{number}.jsonl.gz", gzip.compress(b'{"text":"a"}\n' * 3000))
    assert "With parts/3.jsonl.gz" in bench.error(None, "parts")
    assert "10,000 rows" in bench.error(None, [name] * 4)


def test_data_that_compresses_very_well_passes(bench):
    limit(bench)
    rows = [{"system": "Sort the ticket. " * 3000, "prompt": f"ticket {each}", "response": "a"} for each in range(30)]
    content = lzma.compress(plain := jsonl(rows).encode())
    assert len(plain) > 1000 * len(content)
    assert len(bench.rows(content, "a.jsonl.xz", context=100_000).train) == 30


TEN_ROWS = {
    "a.jsonl": lambda: jsonl(ROWS),
    "spaced.jsonl": lambda: jsonl(ROWS).replace("\n", "\n\n"),
    "a.csv": lambda: "text\n" + "".join(f'"{row["text"]}\n{{more}}"\n' for row in ROWS),
    "a.parquet": lambda: parquet([row["text"] for row in ROWS]),
}


@pytest.mark.parametrize("name", TEN_ROWS)
def test_the_limit_on_rows_is_exact_and_counts_only_those_that_are_used(bench, name):
    limit(bench, max_data_rows=9)
    message = bench.error(TEN_ROWS[name](), name)
    assert "more than 9 rows" in message
    assert "TUNEYARD_MAX_DATA_ROWS" in message
    assert len(bench.prepare(name, max_examples=9).train) == 9
    assert bench.prepare(name, text_mode="blocks").report.rows == 10
    limit(bench, max_data_rows=10)
    assert len(bench.prepare(name).train) == 10


def test_the_limit_on_bytes_is_of_both_sides_unpacked(bench):
    size = len(plain := jsonl(ROWS).encode())
    name = bench.write("a.jsonl.gz", gzip.compress(plain))
    limit(bench, max_unpacked_bytes=2 * size - 1)
    assert "TUNEYARD_MAX_UNPACKED_BYTES" in bench.error(None, name, eval=name)
    limit(bench, max_unpacked_bytes=2 * size)
    assert len(bench.prepare(name, eval=name).eval) == 10


def test_a_machine_with_many_cores_starts_only_the_threads_that_its_memory_allows(bench, monkeypatch):
    sizes, start = [], ThreadPoolExecutor.__init__
    monkeypatch.setattr(ThreadPoolExecutor, "__init__", lambda pool, size, **_: sizes.append(size) or start(pool, size))
    bench.cache.cores = 128
    limit(bench)
    bench.rows(ROWS)
    assert sizes == [16]
