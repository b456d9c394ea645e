"""Commented starting specs, one per method. `tuneyard init` and the dashboard offer them."""

from dataclasses import dataclass
from importlib.resources import files

NAMES = (
    "chat",
    "text",
    "lora",
    "qlora",
    "gem",
    "longalign",
    "dpo",
    "simpo",
    "orpo",
    "kto",
    "grpo",
    "distill",
    "quantize",
    "basis-sharing",
)


@dataclass(frozen=True)
class Preset:
    name: str
    text: str
    """YAML. Its `data.train` stands for the user's file."""

    @property
    def summary(self) -> str:
        return self.text.partition("\n")[0].removeprefix("# ")


def presets() -> dict[str, Preset]:
    """By name, the plainest first."""
    return {name: Preset(name, files(__name__).joinpath(f"{name}.yaml").read_text("utf-8")) for name in NAMES}
