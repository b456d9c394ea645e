"""What a job of the kind `export` made, as in `export.json`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from .text import printable

EXPORT_REPORT = "export.json"
GGUF = "gguf"


class GgufReport(BaseModel):
    format_version: Literal[1] = 1
    type: Literal["gguf"] = "gguf"
    file: str
    bytes: int
    sha256: str
    quantization: str
    llama_cpp: str = Field(description="The build that converted and checked it.")
    system: str | None
    question: str
    answer: str
    drift: float | None = Field(
        description="How far its log-probabilities are from transformers', in nats. Null if memory was too short."
    )

    def describe(self, output: Path | None = None) -> str:
        path = (output or Path()) / self.file
        return f"{path} has {self.bytes:,} bytes, and has answered a question in llama.cpp. Its Modelfile is beside it."


class HubReport(BaseModel):
    format_version: Literal[1] = 1
    type: Literal["hub"] = "hub"
    repo: str
    url: str
    commit: str
    private: bool
    changed: bool = Field(description="False if the repository held this model already.")

    def describe(self, output: Path | None = None) -> str:
        news = "now holds the model" if self.changed else "held this model already"
        access = "private" if self.private else "public"
        return printable(f"The {access} repository {self.url} {news}, at commit {self.commit[:12]}.")


ExportReport = GgufReport | HubReport
EXPORT_REPORTS: TypeAdapter[ExportReport] = TypeAdapter(Annotated[ExportReport, Field(discriminator="type")])
