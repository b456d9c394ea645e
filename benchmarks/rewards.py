"""GRPO beside TRL's trainer, in sampled answers a second. Neither uses vLLM.

python -m benchmarks.rewards PROBLEMS.jsonl  # SmolLM2-135M on rows of question and answer, such as GSM8K's
python -m benchmarks.rewards --workload 1b   # A model shape with random weights, on random words

The reward is an answer's likeness to the expected one. It differs in every group, so no answer's passes are skipped.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.bench import versions
from benchmarks.preferences import write_random_rows
from benchmarks.processes import Rows, TrainerError, apart, peak_gib, read_rows, run_trainer, train
from benchmarks.workloads import Workload, chat_model_folder, chosen_workload, workload_parser, write_weights

GROUP_SIZE = 8
STEPS = 4  # The first warms up.
# By whether it is on a GPU: a step's prompts, and the longest answer.
SIZES = {False: (2, 64), True: (16, 128)}
# The answers in each of the peer's passes, and how it generates. The fastest counts.
_PEER_SETTINGS = {
    False: ((1, "generate"), (4, "generate"), (4, "continuous")),
    True: ((16, "generate"), (16, "continuous")),
}


@dataclass(frozen=True)
class Speed:
    setting: str
    samples_per_second: float
    answer_length: float
    peak_gib: float

    def __str__(self) -> str:
        return f"{self.samples_per_second:.2f} samples/s of {self.answer_length:.0f} tokens in {self.peak_gib:.2f} GiB"


@dataclass
class Comparison:
    workload: Workload
    folder: Path  # Holds `model/` and `train.jsonl`.
    train: Callable[..., Rows] = train

    def ours(self, **others: Any) -> Speed:
        prompts, tokens = SIZES[self.workload.on_gpu]
        loss = {"type": "grpo", "rewards": [{"type": "similarity"}], "group_size": GROUP_SIZE, "max_new_tokens": tokens}
        changes = {"loss": loss, "data": {"shuffle": False, "max_length": None}, "training": {"batch_size": prompts}}
        rows = self.train(self.workload.spec(changes | others), self._output(), self.workload.gpu_id, STEPS)
        if any(row["no_signal_share"] for row in rows):
            raise TrainerError("Some groups had no signal, so Tuneyard did less work than the peer.")
        return self._speed("", rows)

    def peers(self) -> Iterator[Speed]:
        """One that fails, as for lack of memory, is left out."""
        for batch, engine in _PEER_SETTINGS[self.workload.on_gpu]:
            output, workload = self._output(), json.dumps(asdict(self.workload))
            arguments = ["benchmarks.trl_reward_peer", workload, batch, engine, self.folder, output]
            try:
                yield self._speed(
                    f"{batch} a pass, {engine}", run_trainer(arguments, output, self.workload.gpu_id, STEPS)
                )
            except TrainerError as error:
                print(error, file=sys.stderr)

    def _output(self) -> Path:
        shutil.rmtree(output := self.folder / "run", ignore_errors=True)
        return output

    def _speed(self, setting: str, rows: Rows) -> Speed:
        samples = (STEPS - 1) * SIZES[self.workload.on_gpu][0] * GROUP_SIZE
        length = fmean(row["answer_length"] for row in rows[1:STEPS])
        return Speed(setting, samples / (rows[STEPS - 1]["time"] - rows[0]["time"]), length, peak_gib(rows))


def _write_prompts(pairs: list[tuple[str, str]], folder: Path) -> None:
    rows = ({"prompt": [{"role": "user", "content": prompt}], "answer": answer} for prompt, answer in pairs)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_random_prompts(workload: Workload, weights: Path, folder: Path) -> None:
    write_random_rows("kto", workload, weights, folder)
    rows = read_rows(folder / "train.jsonl")
    # Those rows are sorted by length within steps of another size.
    rows = [row for start in range(7) for row in rows[start::7]]
    _write_prompts([(row["prompt"][0]["content"], row["completion"][0]["content"]) for row in rows], folder)


def _write_inputs(workload: Workload, data: Path | None, folder: Path) -> None:
    if data is None:
        write_weights("llama", workload.shape, folder / "weights", workload.on_gpu)
        write_random_prompts(workload, folder / "weights", folder)
    else:
        (folder / "model").symlink_to(chat_model_folder())
        _write_prompts([(row["question"], row["answer"]) for row in read_rows(data)[:200]], folder)


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="JSON Lines")
    options = parser.parse_args()
    workload = chosen_workload(options)
    with tempfile.TemporaryDirectory() as scratch:
        apart(_write_inputs, workload, options.data, Path(scratch))
        comparison = Comparison(workload, Path(scratch))
        print(f"Tuneyard: {(ours := comparison.ours())}", flush=True)
        for peer in comparison.peers():
            ratio = ours.samples_per_second / peer.samples_per_second
            print(f"TRL, {peer.setting}: {peer}. Tuneyard is {ratio:.2f} times as fast.", flush=True)
    print(f"\nLoad average {os.getloadavg()[1]:.1f}. {versions()}")


if __name__ == "__main__":
    main()
