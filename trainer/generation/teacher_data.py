"""Replacing a run's prompts with the teacher's continuations of them. Each finished batch is kept."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from tuneyard.core import runs
from tuneyard.core.files import hidden_twin, replacing, sync, write_atomically
from tuneyard.reading.records import IGNORE_INDEX, Tokens

from ..batching.steps import StepPlan
from ..data.cache import code_identity
from ..data.examples import Examples, ExampleWriter
from ..data.report.counts import DataReport, RowGroup, SplitReport
from ..data.report.previews import previews
from ..preparation.prepared import PreparedRun
from ..runtime.ranks import Ranks
from ..runtime.result_store import ResultStore
from .decoding import Request, SeededDraws
from .generator import Generator, most_at_once

log = logging.getLogger(__name__)

_SIDES = ("train", "eval")
_ROWS = {"train": runs.TEACHER_DATA, "eval": runs.HELD_OUT_TEACHER_DATA}
_CPU_BATCH = 32  # A batch is lost to an interruption, and a CPU is slow.
_UNFINISHED = "the teacher had not finished; raise data.from_teacher.max_new_tokens or data.max_length"

Key = tuple[str, int]  # A side, and an example's index in it.


@dataclass(frozen=True)
class TeacherData:
    run: PreparedRun
    output: Path
    ranks: Ranks

    @property
    def _result_store(self) -> ResultStore:
        return ResultStore(self.output / runs.PRECOMPUTED / "teacher_data")

    @property
    def _prompts(self) -> dict[str, Examples]:
        """Data that was given for evaluation stays as it is; a held-out share is the teacher's too."""
        data = self.run.data
        held_out = {"eval": data.eval} if data.eval is not None and self.run.spec.data.eval_fraction else {}
        return {"train": data.train} | held_out

    def complete(self, load_teacher: Callable[[], PreTrainedModel], progress: Callable[[float], None]) -> PreparedRun:
        """The run with the teacher's examples. Collective."""
        if not self.ranks.from_main(self._is_assembled):
            if missing := self.ranks.from_main(self._missing):
                self._generate(load_teacher(), missing, progress)
                self.ranks.wait()  # Every rank has written its own by now.
            self.ranks.from_main(self._assemble)
        return self._as_run()

    def _as_run(self) -> PreparedRun:
        examples = {side: Examples(self._arrow(side)) for side in self._prompts}
        report = self.run.data.report.model_copy(deep=True)
        for side, split in zip(examples, (report, report.eval), strict=False):
            assert split is not None
            _recount(split, examples[side], report)
        report.previews = previews(examples["train"], report.files, self.run.tokenizer)
        if self.ranks.is_main:
            write_atomically(self.output / runs.DATA_REPORT, report.model_dump_json(indent=2))
        log.info("With the teacher's continuations: %s", report.counts())
        data = replace(
            self.run.data, train=examples["train"], eval=examples.get("eval", self.run.data.eval), report=report
        )
        return replace(self.run, data=data, plan=StepPlan(self.run.spec, data.train.lengths, data.train.group_starts))

    def _arrow(self, side: str) -> Path:
        return self.output / runs.PRECOMPUTED / f"teacher_data.{side}.arrow"

    def _written(self) -> dict[Key, torch.Tensor]:
        result_store = self._result_store
        pieces = (item for name in result_store.names() for item in result_store.get(name).items())
        return {(side, int(index)): tokens for key, tokens in pieces for side, index in [key.split("-")]}

    def _missing(self) -> list[Key]:
        """Longest first, so that a batch needs little padding and too large a one fails at once."""
        written, prompts = self._written(), self._prompts
        keys = [
            (side, index) for side in prompts for index in range(len(prompts[side])) if (side, index) not in written
        ]
        return sorted(keys, key=lambda key: -prompts[key[0]].lengths[key[1]])

    def _generate(self, model: PreTrainedModel, missing: list[Key], progress: Callable[[float], None]) -> None:
        spec, prompts, end_ids = self.run.spec, self._prompts, self.run.data.end_token_ids
        options = spec.data.from_teacher
        assert options is not None
        generator = Generator(model, SeededDraws(options.temperature, options.top_p, len(self.run.tokenizer)))
        longest = min(self.run.data.report.max_length, self.run.longest + options.max_new_tokens)
        size = self.ranks.from_main(lambda: _batch_size(model, longest, self.run))
        batches = [missing[start : start + size] for start in range(0, len(missing), size)]
        mine, left = batches[self.ranks.index :: self.ranks.count], len(missing) / sum(map(len, prompts.values()))
        if runs.checkpoint_steps(self.output):
            log.warning("%d of the teacher's samples were lost. Those written now may differ from them.", len(missing))
        log.info("The teacher is continuing %d prompts, %d at a time.", len(missing), size)

        def request(side: str, index: int) -> Request:
            prompt = prompts[side].take([index])[0].input_ids[:-1].tolist()
            room = min(options.max_new_tokens, self.run.data.report.max_length - len(prompt))
            return Request(prompt, room, [spec.training.seed, _SIDES.index(side), index])

        for number, keys in enumerate(mine):
            done = 1 - left * (1 - number / len(mine))
            written = generator.generate([request(*key) for key in keys], lambda _: progress(done))  # noqa: B023
            for tokens in written:
                # The student learns the end marker that its export stops on.
                if tokens[-1] in generator.stop_ids and tokens[-1] not in end_ids:
                    tokens[-1] = end_ids[0]
            named = {
                f"{side}-{index}": torch.tensor(tokens, dtype=torch.int32)
                for (side, index), tokens in zip(keys, written, strict=True)
            }
            self._result_store.put(next(iter(named)), named)

    def _assemble(self) -> None:
        written = self._written()
        for side, prompts in self._prompts.items():
            with replacing(self.output / _ROWS[side]) as file:
                file.writelines(f"{json.dumps(row)}\n".encode() for row in self._write_side(side, prompts, written))
        self._result_store.put_note("assembled", self._stamp())

    def _is_assembled(self) -> bool:
        return bool(self._result_store.get_note("assembled") == self._stamp())

    def _stamp(self) -> dict[str, object]:
        """The Arrow files are a cache of the result store, so another release makes its own."""
        paths = [path for side in self._prompts for path in (self._arrow(side), self.output / _ROWS[side])]
        return {"code": code_identity(), "bytes": [path.stat().st_size if path.exists() else None for path in paths]}

    def _write_side(
        self, side: str, prompts: Examples, written: dict[Key, torch.Tensor]
    ) -> Iterator[dict[str, object]]:
        """Write the examples, and yield each as a row for people to read and for later jobs to train on."""
        data, decode = self.run.data, self.run.tokenizer.decode
        partial = hidden_twin(self._arrow(side))
        origins = zip(prompts.column("file").tolist(), prompts.column("line").tolist(), strict=True)
        with ExampleWriter(partial) as writer:
            for index, (file, line) in enumerate(origins):
                prompt, tokens = prompts.take([index])[0], written[side, index].numpy()
                ids, labels = (np.concatenate([part[:-1], tokens]).astype(np.int32) for part in prompt)
                labels[0] = IGNORE_INDEX
                has_ended = int(tokens[-1]) in data.end_token_ids
                writer.add(Tokens(ids, labels), file, line, len(ids) + (not has_ended))
                yield {
                    "source": data.report.files[file].source,
                    "line": line,
                    "prompt": decode(prompt.input_ids[:-1]),
                    "response": decode(tokens[:-1] if has_ended else tokens),
                    "finish_reason": "stop" if has_ended else "length",
                    "input_ids": ids.tolist(),
                    "labels": labels.tolist(),
                }
        sync(partial)
        partial.replace(self._arrow(side))


def _batch_size(model: PreTrainedModel, longest: int, run: PreparedRun) -> int:
    fitting = most_at_once(model, longest, run.host_bytes_per_rank)
    return min(fitting, _CPU_BATCH) if model.device.type == "cpu" else fitting


def _recount(split: SplitReport, examples: Examples, report: DataReport) -> None:
    split.tokens, split.supervised_tokens = int(examples.lengths.sum()), int(examples.target_counts.sum())
    is_cut = examples.column("full_length") > examples.lengths
    files, lines = examples.column("file")[is_cut], examples.column("line")[is_cut]
    split.truncated = int(is_cut.sum())
    split.truncated_rows = [
        RowGroup(
            source=each.source,
            reason="unfinished",
            message=_UNFINISHED,
            unit=each.unit,
            lines=lines[files == number].tolist(),
        )
        for number, each in enumerate(report.files)
        if number in files
    ]
