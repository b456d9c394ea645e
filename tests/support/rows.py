"""Training data for tiny models."""

import json
import random


def token_rows(count, *, seed=0, longest=40, vocabulary=259):
    """Pre-tokenized rows of uneven length, with a prompt and sometimes a gap that are not targets."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [rng.randrange(vocabulary) for _ in range(rng.randint(2, longest))]
        prompt = rng.randrange(len(ids))
        labels = [-100 if position < prompt or rng.random() < 0.1 else token for position, token in enumerate(ids)]
        rows.append({"input_ids": ids, "labels": [*labels[:-1], ids[-1]]})
    return rows


def chat_rows(count, answer="Aye."):
    return [
        {"messages": [{"role": "user", "content": f"Is {number} odd?"}, {"role": "assistant", "content": answer}]}
        for number in range(count)
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def merged(base, changes):
    """`base` with `changes`, section by section."""
    both = {
        key: merged(base[key], changes[key]) for key in base.keys() & changes.keys() if _are_dicts(base, changes, key)
    }
    return base | changes | both


def _are_dicts(base, changes, key):
    return isinstance(base[key], dict) and isinstance(changes[key], dict)
