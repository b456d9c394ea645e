"""Splits, the report and the cache."""

import gc
import json
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.trainer.data.samples import TRIMMING, everything, numbered_pairs, pair, reasons, texts
from tuneyard.core.errors import ErrorCode
from tuneyard.core.settings import CacheSettings, Settings
from tuneyard.reading.records import Tokens
from tuneyard.trainer.data.cache import cached_folder
from tuneyard.trainer.data.examples import Examples, ExampleWriter


def test_examples_keep_file_order_across_batches_and_cores(bench):
    rows = [{"input_ids": [number // 100, number % 100, 7][: 2 + number % 2]} for number in range(3000)]
    data = bench.rows(rows)
    order = np.random.RandomState(0).permutation(3000).tolist()
    taken = data.train.take(order)
    assert [example.input_ids.tolist() for example in taken] == [rows[index]["input_ids"] for index in order]
    assert {array.dtype for array in (*taken[0], data.train.lengths, data.train.target_counts)} == {np.dtype("int64")}
    assert data.train.take([]) == []
    size = (bench.folder / "train.jsonl").stat().st_size
    assert bench.progress == sorted(bench.progress)
    assert bench.progress[-1] == (size, size)


def test_examples_read_back_in_any_order_from_a_file_of_many_batches(tmp_path):
    rows = [[number // 100, number % 100, 7][: 2 + number % 2] for number in range(3000)]
    with ExampleWriter(tmp_path / "a.arrow", batch_tokens=500) as writer:
        for line, ids in enumerate(rows):
            writer.add(Tokens(np.int32(ids), np.int32(ids)), 0, line)
    written, order = Examples(tmp_path / "a.arrow"), np.random.RandomState(0).permutation(3000).tolist()
    assert [example.input_ids.tolist() for example in written.take(order)] == [rows[index] for index in order]
    assert written.column("line").tolist() == list(range(3000))


def test_a_held_out_share_is_seeded_disjoint_and_in_order(bench):
    rows = numbered_pairs(20)
    all_texts = texts(bench.tokenizer, bench.rows(rows).train)
    data, other = (bench.rows(rows, eval_fraction=0.25, spec={"training": {"seed": seed}}) for seed in (1, 2))
    lines = reasons(data.report.held_out_rows)["held_out"]
    assert len(lines) == 5
    assert texts(bench.tokenizer, data.eval) == [all_texts[line - 1] for line in lines]
    assert texts(bench.tokenizer, data.train) == [text for line, text in enumerate(all_texts, 1) if line not in lines]
    assert data.fingerprint != other.fingerprint


@pytest.mark.parametrize("fraction", [0.001, 0.999])
def test_each_side_gets_an_example(bench, fraction):
    data = bench.rows(numbered_pairs(2), eval_fraction=fraction)
    assert (len(data.train), len(data.eval)) == (1, 1)
    assert "at least two examples" in bench.error([pair()], eval_fraction=fraction)


def test_every_row_is_accounted_for(bench):
    rows = [pair(response=""), {"x": 1}, *numbered_pairs(700), {"x": 1}]
    data = bench.rows(rows, max_examples=8, eval_fraction=0.2, skip_invalid_rows=True)
    report = data.report
    assert (report.rows, report.examples, report.dropped, report.held_out) == (703, 8, 2, 2)
    assert (report.past_max_examples, report.files[0].first_unused) == (691, 13)
    assert report.tokens == sum(len(example.input_ids) for example in everything(data.train))
    assert report.supervised_tokens == sum((example.labels != -100).sum() for example in everything(data.train))
    assert json.loads(report.model_dump_json())["format_version"] == 2


def test_max_examples_takes_the_first_and_ignores_what_follows(bench):
    rows = numbered_pairs(5)
    assert bench.rows([*rows, {"x": 1}], max_examples=3).fingerprint == bench.rows(rows[:3]).fingerprint


def test_duplicates_and_overlap(bench):
    a, b, c = numbered_pairs(3)
    report = bench.rows([a, b, a], eval=bench.write("eval.jsonl", [c, b])).report
    assert (report.examples, reasons(report.duplicate_rows)) == (3, {"duplicate": [3]})
    assert (report.overlap, report.overlap_rows[0].source, report.overlap_rows[0].lines) == (1, "eval.jsonl", [2])
    assert "eval.jsonl, line 2" in report.warnings[-1]


def test_evaluation_data_is_checked_too(bench):
    assert "eval.jsonl, line 1" in bench.error([pair()], eval=bench.write("eval.jsonl", [{"x": 1}]))
    empty = bench.write("eval.jsonl", [pair(response="")])
    assert "data.eval" in bench.error([pair()], eval=empty, code=ErrorCode.NO_TARGETS)


def test_the_same_upload_again_hits_the_cache_under_its_new_name(bench):
    for upload in ("file-aa", "file-bb"):
        path = bench.folder / bench.write(f"store/{upload}/mine.jsonl", [pair(), pair(response="")])
        report = bench.prepare(upload, locations={upload: path}).report
        assert bool(bench.progress) == (upload == "file-aa")
        assert report.dropped_rows[0].source == f"{upload} (mine.jsonl)"
        assert bench.reports[-1] == report
        assert "store" not in report.model_dump_json()


def test_the_cache_is_keyed_on_content_tokenizer_template_and_options(bench):
    rows = [pair("a ", "word " * 9), pair()]
    seen = [bench.rows(rows), bench.rows(rows[::-1]), bench.rows(rows, train_on="all"), bench.rows(rows, max_length=30)]
    seen.append(bench.rows(rows, eval="train.jsonl"))
    bench.tokenizer.chat_template = TRIMMING
    seen.append(bench.rows(rows))
    bench.tokenizer.add_tokens(["word"])
    seen.append(bench.rows(rows))
    assert len({data.fingerprint for data in seen}) == len(seen)


def test_a_refreshed_or_damaged_entry_is_made_again(bench):
    first = bench.rows([pair()])
    bench.cache = bench.cache.model_copy(update={"refresh": True})
    assert bench.rows([pair()]).fingerprint == first.fingerprint
    assert bench.progress
    assert len(everything(first.train)) == 1

    bench.cache = bench.cache.model_copy(update={"refresh": False})
    next(bench.cache.folder.rglob("train.arrow")).write_bytes(b"cut")
    assert len(everything(bench.rows([pair()]).train)) == 1


def test_data_that_changes_while_it_is_read_is_not_cached(bench):
    bench.on_progress = lambda *_: bench.write("train.jsonl", numbered_pairs(2))
    assert "changed while" in bench.error([pair()])
    assert not list(bench.cache.folder.rglob("*.arrow"))


def test_the_cache_keeps_to_its_size_and_drops_what_was_used_longest_ago(tmp_path):
    settings, rng, recent = CacheSettings(folder=tmp_path, cores=1, max_data_bytes=3500), random.Random(0), []
    for now, key in enumerate(rng.choices("abcdef", k=40)):
        with cached_folder(settings, key, lambda folder: (folder / "value").write_bytes(bytes(1000))) as folder:
            pass
        os.utime(folder.parent, (now, now))  # A file system's clock is too coarse to tell these uses apart.
        recent = [key, *(each for each in recent if each != key)][:3]
        assert sorted(path.name for path in (tmp_path / "data").iterdir()) == sorted(recent)


def test_data_stays_in_a_full_cache_for_as_long_as_it_is_in_use(bench):
    bench.cache = Settings(cache=bench.cache.folder, max_data_cache_bytes=0).cache_settings
    in_use = bench.rows(numbered_pairs(4)).train
    for count in (1, 2):
        bench.rows(numbered_pairs(count))
        gc.collect()
    assert len(list(bench.cache.folder.rglob("train.arrow"))) == 2
    assert len(everything(in_use.subset([0, 3]))) == 2
    del in_use
    assert len(bench.rows(numbered_pairs(3)).train) == 3
    assert len(list(bench.cache.folder.rglob("train.arrow"))) == 1


CHURN = """
import random, sys
from tuneyard.core.settings import CacheSettings
from tuneyard.trainer.data.cache import cached_folder

settings = CacheSettings(folder=sys.argv[1], cores=1, max_data_bytes=0)
for key in random.Random(sys.argv[2]).choices("abc", k=100):
    with cached_folder(settings, key, lambda folder: (folder / "value").write_text(key)) as folder:
        assert (folder / "value").read_text() == key
"""


@pytest.mark.slow
def test_processes_that_evict_at_once_never_take_each_others_data(tmp_path):
    processes = [subprocess.Popen([sys.executable, "-c", CHURN, tmp_path, seed]) for seed in "123"]
    assert [process.wait() for process in processes] == [0, 0, 0]


FILL = """
import os, signal, sys, time
from tuneyard.core.settings import CacheSettings
from tuneyard.trainer.data.cache import cached_folder

def fill(folder):
    (folder / "value").write_text(str(os.getpid()))
    if sys.argv[2] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.5)

with cached_folder(CacheSettings(folder=sys.argv[1], cores=1), "key", fill) as folder:
    print((folder / "value").read_text())
"""


def test_processes_that_share_a_cache_fill_it_once(tmp_path):
    command = [sys.executable, "-c", FILL, tmp_path, "live"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    [filler] = {int(process.communicate()[0]) for process in processes}
    assert filler in [process.pid for process in processes]


def test_a_killed_process_leaves_nothing_that_is_trusted(tmp_path):
    assert subprocess.run([sys.executable, "-c", FILL, tmp_path, "die"]).returncode == -signal.SIGKILL
    settings = CacheSettings(folder=tmp_path, cores=1)
    with cached_folder(settings, "key", lambda folder: (folder / "value").write_text("new")):
        assert [path.read_text() for path in tmp_path.rglob("value")] == ["new"]


def test_examples_can_be_used_while_another_job_replaces_their_files(bench):
    train = bench.rows([{"text": "one"}, {"text": "two"}]).train
    for path in bench.cache.folder.rglob("*.arrow"):
        path.unlink()
    assert train.subset(np.array([1])).column("line").tolist() == [2]
