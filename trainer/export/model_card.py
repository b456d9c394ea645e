"""The export's README, in the hub's model card format. It is made to be published, so it names nothing private."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import metadata_load
from pydantic import BaseModel

from tuneyard.core.inputs.model_folders import MODEL_CARD
from tuneyard.core.runs import GraderScore
from tuneyard.core.spec import Lora, Spec

from ..checkpoints.state import TrainingState
from ..compression import compression_method
from ..compression.report import Assessment, Size
from ..grading.results import score_table
from ..modeling.source import ModelSource
from ..preparation.resolved import ResolvedSpec
from .handover import scores_at
from .vllm_serving import Serving

_LICENCE_KEYS = ("license", "license_name", "license_link")
_SECTIONS = ("model", "data", "loss", "batching", "adapter", "compression", "training", "checkpoint", "evaluation")
# By a column's title, its score and its digits.
_SCORES = {
    "Held-out loss": ("eval_loss", 4),
    "Perplexity": ("eval_perplexity", 3),
    "Token accuracy": ("eval_accuracy", 4),
}
_PREFERENCE_SCORES = {
    "Held-out loss": ("eval_objective", 4),
    "Preference accuracy": ("eval_preference_accuracy", 4),
    "Margin": ("eval_margin", 4),
    "Perplexity of the preferred answers": ("eval_perplexity", 3),
}


class Saved(NamedTuple):
    """What the card says of the model as it was saved."""

    size: Size
    auto_class: str
    sees_images: bool
    grew: bool
    was_dequantized: bool
    serving: Serving | None  # Of its adapter.


@dataclass(frozen=True)
class ModelCard:
    resolved: ResolvedSpec
    state: TrainingState
    step: int
    assessment: Assessment | None = None
    graded: Mapping[str, GraderScore] = field(default_factory=dict)

    def text(self, saved: Saved, base: Path, *, for_adapter: bool) -> str:
        spec = self.resolved.spec
        treated = "compressed" if spec.compression else "fine-tuned"
        taught = f" Its teacher was {_named(self.resolved.teacher)}." if self.resolved.teacher else ""
        sections = {
            "Results": self._results(for_adapter=for_adapter),
            "Compression": self._compression(saved.size),
            "Loading": self._loading_adapter(saved) if for_adapter else self._loading_model(saved),
            "Serving with vLLM": _serving(saved.serving) if for_adapter and saved.serving else [],
            # JSON puts no backtick at the start of a line, so nothing in the spec can close the fence.
            "Settings": [f"Without names, paths and texts.\n\n```json\n{json.dumps(_settings(spec), indent=2)}\n```"],
            "Versions": [", ".join(f"{name} {version}" for name, version in self.resolved.versions.items())],
        }
        paragraphs = [
            f"---\n{yaml.safe_dump(self._header(saved, base, for_adapter=for_adapter), sort_keys=False)}---",
            f"# {_plain(spec.name or f'{treated.capitalize()} model')}",
            f"This is {_named(self.resolved.model)}, {treated} with Tuneyard.{taught}",
            "The base model's licence applies.",
            *(text for title, texts in sections.items() if texts for text in (f"## {title}", *texts)),
        ]
        return "\n\n".join(paragraphs) + "\n"

    def _header(self, saved: Saved, base: Path, *, for_adapter: bool) -> dict[str, object]:
        source = self.resolved.model
        return {
            "library_name": "peft" if for_adapter else "transformers",
            "pipeline_tag": "image-text-to-text" if saved.sees_images else "text-generation",
            "tags": ["tuneyard"],
            **({"base_model": source.name} if source.commit else {}),
            **_licence(base),
        }

    def _results(self, *, for_adapter: bool) -> list[str]:
        """No other step's figures, which a reader would take for this model's."""
        state, loss = self.state, self.resolved.spec.loss
        counted = "answers" if loss.feedback or state.last_reward is not None else "examples"
        opening = (
            f"These are the weights of step {self.step}, in a run of {state.step} steps over {state.examples:,} "
            f"{counted} and {state.tokens:,} tokens."
        )
        if state.last_reward is not None and self.step == state.step:  # GRPO's loss stays near 0.
            opening += f" The training reward went from {state.first_reward:.4f} to {state.last_reward:.4f}."
        elif state.first_loss is not None and self.step == state.step:
            opening += f" The training loss went from {state.first_loss:.4f} to {state.last_loss:.4f}."
        if (scores := scores_at(state, self.step)) is None:
            return [opening, *(["This step was not evaluated."] if state.last_eval else [])]
        rows = {"Before the first step": state.initial_eval} if self.step else {}
        rows["Merged with this adapter" if for_adapter else "This model"] = scores
        columns = _SCORES if scores.eval_preference_accuracy is None else _PREFERENCE_SCORES
        shown = {title: column for title, column in columns.items() if getattr(scores, column[0]) is not None}
        table = [f"| | {' | '.join(shown)} |", "|---" * (1 + len(shown)) + "|"] + [
            f"| {title} | {' | '.join(f'{getattr(each, name):.{digits}f}' for name, digits in shown.values())} |"
            for title, each in rows.items()
            if each is not None
        ]
        graded = ["Its answers to held-out examples, with 95% intervals:", "\n".join(score_table(self.graded))]
        return [opening, *(graded if self.graded else []), *(["\n".join(table)] if shown else [])]

    def _compression(self, size: Size) -> list[str]:
        if self.assessment is None:
            return []
        report = self.assessment.report(size)
        return ["\n".join(report.table()), *report.notes]

    def _loading_model(self, saved: Saved) -> list[str]:
        advice = compression_method(self.resolved.spec.compression).loading_advice()
        return [f"It loads with `{saved.auto_class}.from_pretrained`.", *advice]

    def _loading_adapter(self, saved: Saved) -> list[str]:
        spec, options = self.resolved.spec, self.resolved.spec.model_options
        assert spec.adapter is not None
        if spec.compression is not None:
            return ["Use the merged model: this adapter was trained inside the compressed layers, not on the original."]
        steps = {
            f"Load the base model with `{saved.auto_class}.from_pretrained`.": True,
            "Have it dequantized, as with `Mxfp4Config(dequantize=True)`.": saved.was_dequantized,
            "Have it held in 4 bits, as it was in training: `BitsAndBytesConfig(load_in_4bit=True, "
            'bnb_4bit_quant_type="nf4")`.': spec.adapter.base_bits,
            "Give it the context and the other changed settings of the merged model's `config.json`.": (
                options.context or options.arguments
            ),
            "Call its `resize_token_embeddings(len(tokenizer))`. The adapter has the new rows.": saved.grew,
            "Pass it to `PeftModel.from_pretrained`, and use this folder's tokenizer and generation config.": True,
        }
        return ["\n".join(f"1. {step}" for step, applies in steps.items() if applies)]


def _serving(serving: Serving) -> list[str]:
    if serving.obstacle:
        return [f"Serve the merged model. vLLM cannot reproduce it from this adapter: {serving.obstacle}."]
    own_folder = (
        "This adapter also trains some tokens' rows, in a form that vLLM refuses. `vllm/` has them as LoRA on the "
        "embeddings and the head, which vLLM ignores without `--enable-lora-embedding-modules`."
    )
    return [
        *([own_folder] if serving.has_own_folder else []),
        f"From the folder above this one, for vLLM 0.36:\n\n```sh\n{serving.command}\n```",
        "If vLLM cannot adapt a layer of this architecture, serve the merged model.",
    ]


def _named(source: ModelSource) -> str:
    """Any name but a hub id is a path, a URL or a job's id."""
    return f"{_plain(source.name)} at commit {source.commit}" if source.commit else "a model from outside the hub"


def _licence(base: Path) -> dict[str, object]:
    """Many models state their licence only at the top of their card."""
    try:
        header = metadata_load(base / MODEL_CARD) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return {key: header[key] for key in _LICENCE_KEYS if key in header}


def _settings(spec: Spec) -> dict[str, Any]:
    return {name: value for name, value in _public(spec).items() if name in _SECTIONS}


def _public(section: BaseModel) -> dict[str, Any]:
    """Numbers, switches and the spec's own words. Going by the value, a key that is added later leaks nothing."""
    kept: dict[str, Any] = {}
    for name, value in section:
        if isinstance(value, BaseModel):
            value = _public(value)
        elif name == "rewards":
            value = [_public(each) for each in value]
        elif not (isinstance(section, Lora) or _is_public(value)):  # An adapter's targets are the model's layers.
            continue
        if value not in (None, {}, []):
            kept[name] = value
    return kept


def _is_public(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(each, int | float) for each in value)
    return isinstance(value, int | float) or (isinstance(value, str) and value in _words())


@cache
def _words() -> frozenset[object]:
    def within(schema: Any) -> Iterator[object]:
        if isinstance(schema, dict):
            yield from [*schema.get("enum", ()), schema.get("const")]
            yield from within(list(schema.values()))
        elif isinstance(schema, list):
            yield from (word for part in schema for word in within(part))

    return frozenset(word for word in within(Spec.model_json_schema()) if isinstance(word, str))


def _plain(text: str) -> str:
    """Users' text, as text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>&|~#!])", r"\\\1", " ".join(text.split()))
