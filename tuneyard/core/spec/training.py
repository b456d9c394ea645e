"""The optimizer, checkpoints and evaluation."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from .graders import Grader, GraderName, Graders
from .types import Auto, Count, Section, Seed, json_kind, one_of

LION_BETAS = [0.9, 0.99]
_GRADERS = '"auto" or a list such as [{"type": "exact_match"}]'

Metric = Literal["eval_loss", "eval_objective", "eval_tempered_loss", "eval_preference_accuracy"]


class Training(Section):
    epochs: Annotated[
        Auto | Annotated[float, Field(gt=0, le=1e6)], one_of('"auto" or a number above 0, up to 1000000')
    ] = "auto"
    """The number of epochs, which may be fractional. An epoch's last, shorter batch is trained too. `auto` is the
    fewest that give 100 steps, up to 10, or up to 3 on preference data."""
    max_steps: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    """The number of optimizer steps, which overrides `epochs`. 0 prepares, evaluates and exports without training."""
    batch_size: Annotated[Auto | Count, one_of('"auto" or a whole number above 0')] = "auto"
    """The global batch size: examples, pairs or prompts per optimizer step, over all GPUs. `auto` depends on the
    size of the data, from 1 for a few dozen examples to 32 for thousands."""
    learning_rate: Annotated[Auto | Annotated[float, Field(gt=0)], one_of('"auto" or a number above 0')] = "auto"
    """The peak learning rate. `auto` is 1e-6 for DPO, KTO and GRPO, 6e-7 for SimPO and 5e-6 for ORPO, or ten times
    that with LoRA. For other losses it is the first that applies: 1e-4 with LoRA, 2e-6 with Basis Sharing, 8e-6 with
    quantization or distillation, otherwise 2e-5. With Lion it is a fifth of that."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """The learning rate schedule after warm-up. A decay would reach 0 one step past the last, so no step uses 0."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.03
    """The fraction of steps, rounded up, over which the learning rate rises. Step s of W uses s/W of the peak."""
    warmup_steps: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    """The number of those steps, which overrides `warmup_ratio`. A shorter run never reaches the peak."""
    optimizer: Literal["adamw", "lion"] = "adamw"
    """The optimizer. Lion uses less memory, because it keeps one moment where AdamW keeps two."""
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """The decay rates of the optimizer's averages. Lion's default is [0.9, 0.99]."""
    eps: Annotated[float, Field(gt=0)] = 1e-8
    """Added to AdamW's denominator. Lion has none."""
    weight_decay: Annotated[float, Field(ge=0)] = 0
    """The weight decay, which is not applied to biases and norms."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1
    """The threshold for gradient clipping. 0 turns it off."""
    seed: Seed = 42
    """The random seed for shuffling, the evaluation split, dropout, adapter initialisation and sampling."""
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    """`auto` is bf16 on a GPU that has it, else fp32. `fp8` is bf16 with the blocks' matrix products in 8 bits; it
    cannot be combined with quantization or QLoRA. Master weights and gradient sums are always fp32."""

    @model_validator(mode="before")
    @classmethod
    def _default_betas(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("optimizer") == "lion":
            return {"betas": LION_BETAS} | values
        return values


class Checkpointing(Section):
    every_steps: Count | None = None
    """Save a checkpoint every this many steps. Null saves after each epoch."""
    every_minutes: Annotated[float, Field(gt=0)] | None = 15
    """Also save one when this many minutes have passed since the last. Null turns this off."""
    keep: Count = 2
    """How many of the newest checkpoints to keep. With `export: "best"`, the best one is kept too."""
    export: Literal["last", "best"] = "last"
    """Which step to export. `best` is the trained step with the best `evaluation.metric`. It is saved when it is
    found, and needs evaluation data."""


class Profile(Section):
    """A trace by PyTorch's profiler, on the first rank. Traced steps are slower."""

    first_step: Count = 4
    """The first step that is traced. A run that ends sooner has its last steps traced."""
    steps: Annotated[int, Field(ge=1, le=20)] = 2
    """How many steps are traced."""


class Sampling(Section):
    """The base model's own penalties and cut-offs are not applied."""

    max_new_tokens: Annotated[int, Field(ge=1, le=32_768)] = 128
    """The longest answer, in tokens."""
    temperature: Annotated[float, Field(ge=0)] = 0
    """The sampling temperature; 0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Sample from the likeliest tokens that make up this much probability."""


class EarlyStopping(Section):
    patience: Count = 3
    """Stop after this many evaluations in a row without improvement."""
    min_delta: Annotated[float, Field(ge=0)] = 0
    """The metric must gain more than this to count as an improvement."""


class Grading(Section):
    graders: Annotated[
        Annotated[Auto, one_of(_GRADERS), Tag("<text>")] | Annotated[Graders, Tag("<list>")],
        Discriminator(json_kind, custom_error_type="graders", custom_error_message=f"should be {_GRADERS}"),
    ] = "auto"
    """What scores the model's answers to the held-out data. `auto` takes `exact_match` for short labels, `json` for
    JSON, `tool_call` for calls, and none for free text. An empty list grades nothing."""
    max_graded: Annotated[int, Field(ge=1, le=100_000)] = 200
    """The most held-out examples to answer and grade, chosen by the seed."""
    max_answer_tokens: Annotated[
        Auto | Annotated[int, Field(ge=1, le=32_768)], one_of('"auto" or a whole number from 1 to 32768')
    ] = "auto"
    """The longest graded answer. `auto` is twice the longest expected one and 16 more, or 256 where none is given."""

    @property
    def named_graders(self) -> dict[str, Grader]:
        graders = [] if self.graders == "auto" else self.graders
        return {f"evaluation.graders.{number}": each for number, each in enumerate(graders)}


class Evaluation(Grading):
    every_steps: Count | None = None
    """Evaluate every this many steps. Null evaluates after each epoch. The first and final model are always
    evaluated."""
    prompts: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=100)] = []
    """Prompts to answer at each evaluation, into `samples.jsonl`. Each is a user's message if the training data has
    chats, and otherwise text to continue."""
    sampling: Sampling = Sampling()
    """How the prompts are answered."""
    stride: Count | None = None
    """Score plain text in windows of `max_length` tokens that start this many tokens apart."""
    metric: Annotated[Literal[Auto, Metric, "score"] | GraderName, one_of("a metric or a grader's name")] = "auto"
    """The metric for the best checkpoint and early stopping: a loss, a grader's name, or `score` for the first grader.
    With a grader, every evaluation is graded. `auto` is `eval_loss` for cross-entropy, `eval_tempered_loss` for GEM,
    `eval_objective` for distillation and preferences, which also have `eval_preference_accuracy`. For GRPO it is the
    held-out reward."""
    early_stopping: EarlyStopping | None = None
    """End the run once `metric` has stopped improving."""
