"""`compression_report.json`: what compression saved, and what it cost."""

from collections import Counter
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from tuneyard.core.runs import Scores
from tuneyard.core.spec import Compression

ScoredOn = Literal["evaluation_data", "teacher_samples", "training_sample"]


class Size(BaseModel):
    parameters: int
    bytes: int


class Measurement(Size):
    eval_loss: float
    eval_perplexity: float
    eval_strided_perplexity: float | None = Field(default=None, exclude_if=lambda value: value is None)
    scores: dict[str, float] = {}
    """Each grader's mean."""

    @classmethod
    def of(cls, size: Size, scores: Scores) -> Self:
        return cls(**size.model_dump(), **scores.model_dump(include=set(cls.model_fields)), scores=scores.graded)


class Speed(BaseModel):
    prompt_tokens_per_second: float
    generated_tokens_per_second: float

    def __str__(self) -> str:
        reading, writing = self.prompt_tokens_per_second, self.generated_tokens_per_second
        return f"reads {reading:,.0f} tokens a second and writes {writing:,.1f}"


class Speeds(BaseModel):
    """In transformers, on the CPU that wrote the export."""

    threads: int
    original: Speed
    export: Speed

    def sentence(self) -> str:
        threads = f"{self.threads} CPU thread{'s' * (self.threads > 1)}"
        return f"In transformers on {threads}, the export {self.export}. The original {self.original}."


class CompressionReport(BaseModel):
    format_version: Literal[2] = 2  # Version 1 has no `speed`, and its `compression` no `recipe`.
    compression: Compression
    precision: str
    scored_on: ScoredOn
    exported_step: int
    original: Measurement
    compressed: Measurement
    """Before the first step."""
    trained: Measurement
    """The export. With no steps it is the same as `compressed`."""
    speed: Speeds | None = None
    notes: list[str]

    def table(self) -> list[str]:
        """In Markdown, which reads as well in a log."""
        names = list(self.trained.scores)
        headings = ["Model", "Parameters", "Bytes on disk", "Loss", "Perplexity", *(f"`{name}`" for name in names)]
        lines = [f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
        stages = {"Original": self.original, "Compressed": self.compressed, "Trained": self.trained}
        for title, stage in list(stages.items())[: 3 if self.exported_step else 2]:
            size = f"{stage.parameters:,} | {stage.bytes:,}"
            graded = "".join(f" {stage.scores[name]:.3f} |" if name in stage.scores else " |" for name in names)
            lines.append(f"| {title} | {size} | {stage.eval_loss:.4f} | {stage.eval_perplexity:.3f} |{graded}")
        return lines

    def grave_loss(self) -> str | None:
        """A warning, if the export has over twice the original's perplexity."""
        original, exported = self.original.eval_perplexity, self.trained.eval_perplexity
        if exported <= 2 * original:
            return None
        data = "training examples" if self.scored_on == "training_sample" else "held-out data"
        return (
            f"The compressed model's perplexity on {data} is {exported:.3f}, over twice the original's {original:.3f}. "
            f"Compress with {self.compression.milder}, or train for longer."
        )


class Assessment(BaseModel):
    """What is known of the report before the export."""

    compression: Compression
    precision: str
    scored_on: ScoredOn
    exported_step: int
    original: Measurement
    compressed: Scores
    trained: Scores
    notes: list[str]

    def report(self, size: Size) -> CompressionReport:
        """`size` is the export's, which training does not change."""
        sized = {"compressed": Measurement.of(size, self.compressed), "trained": Measurement.of(size, self.trained)}
        return CompressionReport.model_validate(dict(self) | sized)


def weight_bytes(folder: Path) -> int:
    """The size of the weight files that transformers would load from a model's folder."""
    sizes: Counter[str] = Counter()
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        for path in folder.glob(pattern):
            sizes[path.suffix] += path.stat().st_size
    return sizes[".safetensors"] or sizes[".bin"]
