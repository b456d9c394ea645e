"""Where a job of the kind `export` sends a model."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from .types import ByType, Section, one_of, refuse

Quantization = Literal[
    "F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_0", "IQ4_NL", "IQ4_XS",
    "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K",
]  # fmt: skip

_NAME = r"[A-Za-z0-9_]([A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"


class ToGguf(Section):
    """A GGUF file for llama.cpp, and a Modelfile for Ollama."""

    type: Literal["gguf"] = "gguf"
    quantization: Quantization = "Q8_0"
    """llama.cpp's name for the weights' format. `Q8_0` loses almost nothing, and `Q4_K_M` is the usual smaller one."""
    system: Annotated[str, Field(min_length=1, max_length=100_000)] | None = None
    """The system message of chats that have none. Null keeps the job's `data.system`, or else the template's own."""

    @field_validator("quantization", mode="before")
    @classmethod
    def _in_any_case(cls, name: object) -> object:
        return name.upper() if isinstance(name, str) else name


class ToHub(Section):
    """A model repository on the Hugging Face hub."""

    type: Literal["hub"] = "hub"
    repo: Annotated[str, Field(pattern=f"^{_NAME}/{_NAME}$"), one_of("a repository's id, such as team/name")]
    """The repository, such as `team/name`. It is made if need be."""
    private: bool = True
    """If true, a new repository is private, and one that is public already is refused."""

    @field_validator("repo")
    @classmethod
    def _check_repo(cls, repo: str) -> str:
        if "--" in repo or ".." in repo or repo.endswith(".git"):
            refuse("should not have -- or .. in it, nor end in .git, as the hub refuses such names")
        return repo


Destination = Annotated[ToGguf | ToHub, ByType()]
