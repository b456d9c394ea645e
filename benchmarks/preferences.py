"""DPO or KTO beside TRL's trainer: the same steps on the same rows, with the reference's passes included.

python -m benchmarks.preferences dpo PAIRS.json     # SmolLM2-135M on real rows, in any shape that a job takes
python -m benchmarks.preferences kto THUMBS.json
python -m benchmarks.preferences dpo --workload 1b  # A model shape with random weights, on random words
"""

import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.bench import versions
from benchmarks.processes import Rows, TrainerError, apart, peak_gib, run_trainer, train
from benchmarks.workloads import (
    PROMPT_SHARE,
    STEPS,
    WARM_UP_STEPS,
    Workload,
    chat_model_folder,
    chosen_workload,
    workload_parser,
    write_weights,
)
from tuneyard.core.settings import usable_cores

REFERENCE_TIMES = "reference.json"
# The rows in each of the peer's passes, of which the fastest counts. It pads, and its KTO needs two.
_PEER_BATCHES = {("dpo", False): (1, 2), ("kto", False): (2, 4), ("dpo", True): (2, 4), ("kto", True): (4, 8)}
_TEMPLATE = "{% for m in messages %}<s> {{ m.content }} </s>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"


@dataclass
class CpuClock:
    """What a process and its descendants have used, by the time of day."""

    readings: list[tuple[float, float]] = field(default_factory=list)

    def read(self, process_id: int) -> None:
        with suppress(psutil.NoSuchProcess):
            family = [process := psutil.Process(process_id), *process.children(recursive=True)]
            self.readings.append((time.time(), sum(sum(each.cpu_times()[:4]) for each in family)))

    def at(self, moment: float) -> float:
        times, used = np.array(self.readings).T
        # The run is stopped as soon as its last step shows, so that may come after the last reading.
        beyond = max(0, moment - times[-1]) * (used[-1] - used[-5:][0]) / (times[-1] - times[-5:][0])
        return float(np.interp(moment, times, used) + beyond)


@dataclass(frozen=True)
class Timing:
    """Of the steps after the warm-up, with their share of the reference's pass."""

    setting: str
    seconds: float
    cpu_seconds: float | None
    peak_gib: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s in {self.peak_gib:.2f} GiB"


@dataclass
class Comparison:
    loss: str
    workload: Workload
    folder: Path  # Holds `model/` and `train.jsonl`.
    forked: Callable[..., Rows] | None = None  # In place of `tuneyard train`.
    tokens: int = 0  # Of the timed steps, with a pair's prompt counted twice.
    _timed_share: float = 0

    def ours(self, **resources: Any) -> Timing:
        changes = {"loss": {"type": self.loss}, "data": {"shuffle": False, "max_length": None}, "resources": resources}
        spec, clock, output = self.workload.spec(changes), CpuClock(), self._output()
        arguments = (spec, output, self.workload.gpu_id, STEPS)
        rows = self.forked(*arguments) if self.forked else train(*arguments, clock.read)
        tokens = [row["tokens"] for row in rows]
        self.tokens = sum(tokens[WARM_UP_STEPS:])
        self._timed_share = self.tokens / sum(tokens)
        # The first piece is the reference's warm-up. It has the first step's rows, without KTO's mismatched ones.
        first, *_, last = sorted(path.stat().st_mtime for path in (output / "groundwork/reference").iterdir())
        covered = 1 - tokens[0] / sum(tokens) / (2 if self.loss == "kto" else 1)
        return self._timing("", rows, (first, last), self._timed_share / covered, clock)

    def peers(self) -> Iterator[Timing]:
        """After `ours`. One that fails, as for lack of memory, is left out."""
        for batch in _PEER_BATCHES[self.loss, self.workload.on_gpu]:
            clock, output, workload = CpuClock(), self._output(), json.dumps(asdict(self.workload))
            arguments = ["benchmarks.trl_preference_peer", self.loss, workload, batch, self.folder, output]
            try:
                rows = run_trainer(arguments, output, self.workload.gpu_id, STEPS, clock.read)
            except TrainerError as error:
                print(error, file=sys.stderr)
                continue
            reference = json.loads((output / REFERENCE_TIMES).read_text())
            yield self._timing(f"{batch} a pass", rows, reference, self._timed_share, clock)

    def _output(self) -> Path:
        shutil.rmtree(output := self.folder / "run", ignore_errors=True)
        return output

    def _timing(self, setting: str, rows: Rows, reference: Any, share: float, clock: CpuClock) -> Timing:
        def elapsed(at: Callable[[float], float]) -> float:
            steps = at(rows[STEPS - 1]["time"]) - at(rows[WARM_UP_STEPS - 1]["time"])
            return steps + share * (at(reference[1]) - at(reference[0]))

        return Timing(setting, elapsed(float), elapsed(clock.at) if clock.readings else None, peak_gib(rows))


def _write_steps(rows: Iterator[dict[str, Any]], workload: Workload, folder: Path) -> None:
    """Each step's rows are sorted by length, which spares the peer most of its padding."""
    steps = [list(islice(rows, workload.examples_per_step)) for _ in range(STEPS)]
    if len(steps[-1]) < workload.examples_per_step:
        sys.exit("The file has too few rows that fit. Raise --max-length, or lower --batch-size.")

    def padded(row: dict[str, Any]) -> int:
        lengths = {key: len(json.dumps(value)) for key, value in row.items()}
        return lengths.pop("prompt") + max(lengths.values())

    lines = (json.dumps(row) + "\n" for step in steps for row in sorted(step, key=padded))
    (folder / "train.jsonl").write_text("".join(lines))


def write_random_rows(loss: str, workload: Workload, weights: Path, folder: Path) -> None:
    """With a `model/` that has those weights, and a token for each word."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = ["<pad>", "<s>", "</s>", *map(str, range(3, workload.shape["vocab_size"]))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token="<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **special)
    tokenizer.save_pretrained(folder / "model")
    for path in [weights / "config.json", *weights.glob("model*")]:
        (folder / "model" / path.name).symlink_to(path)
    rng, lengths = random.Random(0), workload.lengths()

    def turn(role: str, share: float) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(rng.choices(vocabulary[3:], k=int(share * next(lengths))))}]

    def rows() -> Iterator[dict[str, Any]]:
        while True:
            row, answers = {"prompt": turn("user", PROMPT_SHARE)}, [turn("assistant", 1 - PROMPT_SHARE) for _ in "ab"]
            if loss == "kto":
                yield row | {"completion": answers[0], "label": rng.random() < 0.5}
            else:
                yield row | {"chosen": answers[0], "rejected": answers[1]}

    _write_steps(rows(), workload, folder)


def real_rows(loss: str, path: Path, max_length: int, characters: int | None = None) -> Iterator[dict[str, Any]]:
    """Those that fit, in the one shape that TRL takes too. Each answer is cut to that many `characters`."""
    from transformers import AutoTokenizer

    from tuneyard.core.spec import Columns
    from tuneyard.reading.records import UnusableRowError
    from tuneyard.reading.rows.preferences import LabelledShapes, PairShapes

    tokenizer, text = AutoTokenizer.from_pretrained(chat_model_folder()), path.read_text()
    shapes = (LabelledShapes if loss == "kto" else PairShapes)(Columns(), 0)
    for value in json.loads(text) if text.lstrip().startswith("[") else map(json.loads, text.splitlines()):
        with suppress(UnusableRowError):
            record: Any = shapes.read(value, [])
            chats = {"completion": record.chat} if loss == "kto" else vars(record)
            for answer in (each.messages[-1] for each in chats.values()):
                answer["content"] = answer["content"][:characters]
            if all(
                len(tokenizer.apply_chat_template(each.messages)["input_ids"]) <= max_length for each in chats.values()
            ):
                row = {"prompt": next(iter(chats.values())).messages[:-1]}
                row |= {key: chat.messages[-1:] for key, chat in chats.items()}
                yield row | ({"label": record.is_desirable} if loss == "kto" else {})


def _write_inputs(loss: str, workload: Workload, data: Path | None, folder: Path) -> None:
    if data is None:
        write_weights("llama", workload.shape, folder / "weights", workload.on_gpu)
        write_random_rows(loss, workload, folder / "weights", folder)
    else:
        (folder / "model").symlink_to(chat_model_folder())
        _write_steps(real_rows(loss, data, workload.longest), workload, folder)


def main() -> None:
    parser = workload_parser(__doc__)
    parser.add_argument("loss", choices=["dpo", "kto"])
    parser.add_argument("data", type=Path, nargs="?", help="JSON or JSON Lines")
    parser.add_argument("--batch-size", type=int, help="pairs or rows in a step")
    parser.add_argument("--max-length", type=int, help="longer rows are passed over")
    options = parser.parse_args()
    workload = chosen_workload(options)
    size, longest = options.batch_size or workload.examples_per_step, options.max_length or workload.longest
    if any(size % batch for batch in _PEER_BATCHES[options.loss, workload.on_gpu]):
        parser.error(f"--batch-size must be a multiple of {max(_PEER_BATCHES[options.loss, workload.on_gpu])}")
    workload = replace(workload, examples_per_step=size, longest=longest)
    with tempfile.TemporaryDirectory() as scratch:
        apart(_write_inputs, options.loss, workload, options.data, Path(scratch))
        comparison = Comparison(options.loss, workload, Path(scratch))
        ours = comparison.ours()
        print(f"{STEPS - WARM_UP_STEPS} steps of {size}, {comparison.tokens:,} tokens, {usable_cores()} CPU cores.\n")
        print("| Trainer | Seconds | CPU seconds | Peak GiB | Times ours | By CPU time |", "|---" * 6 + "|", sep="\n")

        def show(name: str, each: Timing) -> None:
            ratios = f"{each.seconds / ours.seconds:.2f} | {each.cpu_seconds / ours.cpu_seconds:.2f}"
            print(
                f"| {name} | {each.seconds:.1f} | {each.cpu_seconds:.1f} | {each.peak_gib:.2f} | {ratios} |", flush=True
            )

        show("Tuneyard", ours)
        if options.loss == "dpo":
            show("Tuneyard, 1 a pass", comparison.ours(micro_batch_tokens=1))
        for peer in comparison.peers():
            show(f"TRL, {peer.setting}", peer)
    print(f"\nLoad average {os.getloadavg()[1]:.1f}. {versions()}")


if __name__ == "__main__":
    main()
