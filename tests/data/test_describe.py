import io

from rich.console import Console

from tests.data.samples import numbered_pairs, pair
from tuneyard.trainer.data.describe import print_data


def printed(bench, data):
    console = Console(file=io.StringIO(), width=100, color_system=None)
    print_data(console, data, bench.tokenizer)
    return console.file.getvalue()


def test_counts_problems_lengths_and_targets_are_legible_without_colour(bench):
    rows = [*numbered_pairs(3), pair(response=""), pair(response="word " * 50), *numbered_pairs(1)]
    output = printed(bench, bench.rows(rows, max_length=40, eval=bench.write("eval.jsonl", rows[:1])))
    for expected in (
        "6 rows, 5 examples",
        "Dropped: train.jsonl, line 4",
        "Truncated: train.jsonl, line 5",
        "Duplicate: train.jsonl, line 6",
        "Overlap with the training data: 1 example",
        "#" * 36 + " 4",
        "assistant\n[[Answer 0<|close|>]]",
    ):
        assert expected in output


def test_users_text_is_neither_markup_nor_terminal_escapes(bench):
    output = printed(bench, bench.rows([pair("[/bold] :smile:", "\x1b[2J\x9b\r\u202e")], "[red]a.jsonl"))
    assert "[/bold] :smile:" in output
    assert "[red]a.jsonl" in output
    assert all(character.isprintable() for character in output.replace("\n", ""))
