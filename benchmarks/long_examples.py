"""Peak memory of one step on one long example, on the CPU, for each form of the plain attention kernel.

python -m benchmarks.long_examples
"""

import json
import tempfile
from pathlib import Path

from benchmarks.processes import apart, peak_gib, train
from benchmarks.workloads import write_model

LENGTHS = (16_384, 65_536)
# One small layer, so that attention is most of the work and anything quadratic would stand out.
SHAPE = {"hidden_size": 32, "head_dim": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 512}
SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1}
CASES = {
    "Packed": ("llama", {}, "pack"),
    "Padded": ("llama", {}, "pad"),
    "Window of 4,096": ("mistral", {"sliding_window": 4096}, "pack"),
    "Soft cap": ("gemma2", {"layer_types": ["full_attention"]}, "pack"),
}


def measure(folder: Path, batching: str, length: int) -> float:
    (folder / "train.jsonl").write_text(json.dumps({"input_ids": [3 + index % 499 for index in range(length)]}))
    spec = {"model": "model", "data": {"train": "train.jsonl", "max_length": length}, "batching": batching}
    rows = train(spec, folder / str(length))
    assert [row["tokens"] for row in rows] == [length]
    return peak_gib(rows)


def main() -> None:
    print("| Attention | " + " | ".join(f"{length:,} tokens" for length in LENGTHS) + " |")
    print("|---" * (1 + len(LENGTHS)) + "|")
    for name, (family, changes, batching) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            apart(write_model, family, SHAPE | changes, Path(scratch, "model"))
            peaks = (f"{measure(Path(scratch), batching, length):.2f} GiB" for length in LENGTHS)
            print(f"| {name} | {' | '.join(peaks)} |", flush=True)


if __name__ == "__main__":
    main()
