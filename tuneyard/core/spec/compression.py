"""How a model is made smaller."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from .data import DataSources
from .types import Auto, ByType, Count, Section, Switch, one_of, refuse

_REFIT_FROM_REDUCTION = 0.4


class Calibration(Section):
    """The examples on which each layer's inputs are recorded."""

    data: DataSources | None = None
    """Calibration data, read with the settings under `data`. Null uses the training examples."""
    examples: Count = 64
    """The maximum number of examples, chosen by the seed."""
    max_length: Annotated[int, Field(ge=2, le=2**24)] = 512
    """The maximum number of tokens per example."""


class BasisCalibration(Calibration):
    """As for quantization, with more and longer examples."""

    examples: Count = 256
    """The maximum number of examples, chosen by the seed."""
    max_length: Annotated[int, Field(ge=2, le=2**24)] = 2048
    """The maximum number of tokens per example."""


class _Method(Section):
    # Advice for when too much quality is lost: "Compress with ...".
    milder: ClassVar[str] = "milder settings"

    @property
    def needed_calibration(self) -> Calibration | None:
        return None


class Quantize(_Method):
    """Weights in a few bits, with BitDistiller's quantization-aware training."""

    published_learning_rate: ClassVar[float] = 8e-6
    milder = "more bits or smaller groups"

    type: Literal["quantize"] = "quantize"
    format: Literal["int2", "int3", "int4", "nf3"] = "int4"
    """Evenly spaced levels in 2, 3 or 4 bits, or eight levels spaced for normally distributed weights."""
    group_size: Annotated[
        Auto | Annotated[int, Field(ge=2, le=2**31 - 1)] | Annotated[int, Field(ge=-1, le=-1)],
        one_of('"auto", a whole number above 1, or -1 for whole rows'),
    ] = "auto"
    """How many weights share a scale, or -1 for a whole row. It must divide every layer's input size. `auto` is the
    first of 128, 64 and 32 that does, otherwise the largest from 16 to 128, otherwise -1."""
    clip: bool = True
    """Calibrate before training, by the `recipe`. False is plain rounding."""
    recipe: Literal["gptq", "published"] = "gptq"
    """`gptq` has each layer make up for the rounding errors before it. `published` is BitDistiller's clipping."""
    calibration: Calibration = Calibration()
    """The examples that the recipe uses."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if not self.clip and self.calibration.data is not None:
            refuse("would not be used, since compression.clip is false; remove it", key="calibration.data")
        return self

    @property
    def needed_calibration(self) -> Calibration | None:
        return self.calibration if self.clip else None


class BasisSharing(_Method):
    """Low-rank layers that share one basis between neighbouring blocks."""

    published_learning_rate: ClassVar[float] = 2e-6
    milder = "a lower reduction"

    type: Literal["basis_sharing"] = "basis_sharing"
    reduction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The fraction of the blocks' matrix parameters to remove."""
    layers_per_basis: Count = 2
    """How many blocks share a basis. A shorter last group keeps the same rank, so it saves less."""
    recipe: Literal["weighted", "published"] = "weighted"
    """`weighted` keeps what the loss depends on, and chooses each group's rank. `published` is the authors' method."""
    refit: Switch = "auto"
    """Refit the coefficients to the compressed model's own inputs. `auto` does so, but with the `published` recipe
    only from a reduction of 0.4."""
    export: Literal["shared", "dense"] = "shared"
    """`dense` multiplies the factors out, for runtimes that know only the original architecture."""
    calibration: BasisCalibration = BasisCalibration()
    """The examples that the factors are fitted to."""

    @property
    def needed_calibration(self) -> Calibration:
        return self.calibration

    @property
    def refits(self) -> bool:
        if self.refit != "auto":
            return self.refit
        return self.recipe == "weighted" or self.reduction >= _REFIT_FROM_REDUCTION


Compression = Annotated[Quantize | BasisSharing, ByType()]
