"""The job spec. It imports without torch, so that the API and the CLI can validate it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Discriminator, Field, JsonValue, Tag, field_validator, model_validator

from tuneyard.core.spec_types import Count, Name, Reference, Section, json_kind, one_of, refuse

DEFAULT_MAX_LENGTH = 2048
LION_BETAS = [0.9, 0.99]

Auto = Literal["auto"]
Switch = Annotated[Auto | bool, one_of('"auto", true or false')]

# Arguments that would change where or how weights load, or which code runs, behind the trainer's back.
_RESERVED_MODEL_ARGUMENTS = frozenset(
    {"architectures", "attn_implementation", "auto_map", "dtype", "model_type", "quantization_config", "torch_dtype"}
)


class ContextExtension(Section):
    """A longer context for a model with rotary positions. It is kept in the export."""

    length: Count
    """The new context length in tokens."""
    rope_scaling: Literal["yarn", "linear", "none"] = "yarn"
    """How positions are rescaled. The factor is the new length over the original one."""
    rope_theta: Annotated[float, Field(gt=1)] | None = None
    """A new rotary base. LongAlign raises it and uses no scaling."""


class ModelOptions(Section):
    name: Reference
    """A hub id, a model folder, a checkpoint folder, `job:<id>` or `job:<id>@<step>`."""
    revision: Name | None = None
    """A hub branch, tag or commit."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    arguments: dict[str, JsonValue] = {}
    """Overrides of the model's configuration, such as `{"attention_dropout": 0.1}`."""
    special_tokens: list[Name] = []
    """New special tokens. The embeddings grow to hold them."""
    context: ContextExtension | None = None

    @field_validator("arguments")
    @classmethod
    def _refuse_reserved(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for key in arguments:
            if key in _RESERVED_MODEL_ARGUMENTS or key.startswith("_"):
                refuse("is set by the trainer; remove it", key=key)
        return arguments


class HubDataset(Section):
    dataset: Reference
    """The dataset's hub id."""
    config: Name | None = None
    split: Name = "train"
    revision: Name | None = None


DataSource = Annotated[
    Annotated[Reference, Tag("<text>")] | Annotated[HubDataset, Tag("<object>")],
    Discriminator(json_kind, custom_error_type="source", custom_error_message="should be a file or a hub dataset"),
]
DataSources = Annotated[
    Annotated[Reference, Tag("<text>")]
    | Annotated[HubDataset, Tag("<object>")]
    | Annotated[list[DataSource], Field(min_length=1, max_length=1000), Tag("<list>")],
    Discriminator(json_kind),
]


class Columns(Section):
    """Which column or key holds what, where detection needs help."""

    messages: Name | None = None
    tools: Name | None = None
    system: Name | None = None
    prompt: Name | None = None
    input: Name | None = None
    response: Name | None = None
    text: Name | None = None


class Data(Section):
    train: DataSources
    """An uploaded file's id, a file, a folder or a hub dataset, or a list of them."""
    eval: DataSources | None = None
    """Held-out data, in the same forms."""
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of `train` to hold out, when there is no `eval`."""
    max_length: Annotated[int, Field(ge=2, le=2**24)] = DEFAULT_MAX_LENGTH
    """Longer examples are cut and reported. The default is capped at the model's context."""
    max_examples: Count | None = None
    """Train on no more than this many examples, the first in file order."""
    shuffle: bool = True
    """False takes examples in file order."""
    train_on: Literal["assistant", "all"] = "assistant"
    """Which tokens of a chat are targets."""
    columns: Columns = Columns()
    chat_template: Annotated[str, Field(min_length=1, max_length=100_000)] | None = None
    """A Jinja template to use and export in place of the model's."""
    text_mode: Literal["documents", "blocks"] = "documents"
    """Plain text as one example per document, or joined and cut into blocks of `max_length` tokens."""
    split_text_by: Literal["paragraph", "line", "file"] | None = None
    """What one document of a text file is. Null is a paragraph, or with blocks the whole file."""
    format: Literal["json", "csv", "text"] | None = None
    """How to read files that are not Parquet or Arrow. Null goes by each file's content and name."""
    encoding: Name | None = None
    """The encoding of files without a byte-order mark, such as `cp1251`. Null detects UTF-8, UTF-16, Windows-1252."""
    skip_invalid_rows: bool = False
    """Report broken rows and go on without them. Otherwise they stop the job before training."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, ValueError):
            refuse('should be the name of a text encoding, such as "utf-8", "cp1251" or "shift_jis"')
        return encoding

    @model_validator(mode="after")
    def _one_held_out_set(self) -> Self:
        if self.eval is not None and self.eval_fraction:
            refuse("cannot be combined with data.eval; keep one of them", key="eval_fraction")
        return self

    @property
    def train_sources(self) -> list[str | HubDataset]:
        return _listed(self.train)

    @property
    def eval_sources(self) -> list[str | HubDataset]:
        return _listed(self.eval)

    @property
    def has_eval(self) -> bool:
        return self.eval is not None or self.eval_fraction > 0


def _listed(sources: str | HubDataset | list[str | HubDataset] | None) -> list[str | HubDataset]:
    if sources is None:
        return []
    return sources if isinstance(sources, list) else [sources]


Weighting = Literal["token", "sequence", "sequence_sum"]


class CrossEntropyLoss(Section):
    type: Literal["cross_entropy"] = "cross_entropy"
    weighting: Weighting = "token"
    """A step's loss is the mean over its targets, the mean of its examples' means, or the mean of their sums."""


class GemLoss(Section):
    type: Literal["gem"] = "gem"
    weighting: Weighting = "token"
    beta: Annotated[float, Field(gt=0, le=1)] = 0.7
    """Lower values keep more entropy."""
    h: Literal["logsigmoid", "linear"] = "logsigmoid"


def _loss_tag(value: Any) -> str:
    if isinstance(value, BaseModel):
        value = value.model_dump()
    return f"<{value.get('type', 'cross_entropy')}>" if isinstance(value, dict) else "<cross_entropy>"


Loss = Annotated[
    Annotated[CrossEntropyLoss, Tag("<cross_entropy>")] | Annotated[GemLoss, Tag("<gem>")],
    Discriminator(
        _loss_tag,
        custom_error_type="refused",
        custom_error_message='should be "cross_entropy" or "gem"; no other loss is available in this release',
        custom_error_context={"key": "type"},
    ),
]


class Lora(Section):
    type: Literal["lora"] = "lora"
    rank: Annotated[int, Field(ge=1, le=4096)] = 8
    alpha: Annotated[float, Field(gt=0)] = 32
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    targets: Annotated[
        Literal["all"] | Annotated[list[Name], Field(min_length=1)],
        one_of('"all" or a list of layer names such as ["q_proj", "v_proj"]'),
    ] = "all"
    """Every linear layer but the head, or the layers with these names."""


class Training(Section):
    epochs: Annotated[float, Field(gt=0, le=1e6)] = 1
    max_steps: Annotated[int, Field(ge=0, le=2**31 - 1)] | None = None
    """Overrides `epochs`. 0 prepares, evaluates and exports without training."""
    batch_size: Count = 32
    """Examples per optimizer step, over all ranks."""
    learning_rate: Annotated[Auto | Annotated[float, Field(gt=0)], one_of('"auto" or a number above 0')] = "auto"
    """`auto` is 2e-5, or 1e-4 with LoRA, and a fifth of that with Lion."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.03
    optimizer: Literal["adamw", "lion"] = "adamw"
    """Lion keeps one moment where AdamW keeps two."""
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """Lion's default is [0.9, 0.99]."""
    eps: Annotated[float, Field(gt=0)] = 1e-8
    weight_decay: Annotated[float, Field(ge=0)] = 0
    """Biases and norms don't decay."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1
    """0 turns clipping off."""
    seed: Annotated[int, Field(ge=0, le=2**32 - 1)] = 42
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is bf16 on a GPU that has it, else fp32."""

    @model_validator(mode="before")
    @classmethod
    def _default_betas(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("optimizer") == "lion":
            return {"betas": LION_BETAS} | values
        return values


class Checkpointing(Section):
    every_steps: Count | None = None
    """Null saves after each epoch."""
    every_minutes: Annotated[float, Field(gt=0)] | None = 15
    keep: Count = 2
    """How many of the newest stay. With `export: "best"` the best one stays too."""
    export: Literal["last", "best"] = "last"
    """`best` is the evaluated step with the lowest `eval_loss`."""


class Sampling(Section):
    max_new_tokens: Annotated[int, Field(ge=1, le=32_768)] = 128
    temperature: Annotated[float, Field(ge=0)] = 0
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1


class EarlyStopping(Section):
    patience: Count = 3
    """Stop after this many evaluations in a row without improvement."""
    min_delta: Annotated[float, Field(ge=0)] = 0
    """The fall in `eval_loss` that counts as an improvement."""


class Evaluation(Section):
    every_steps: Count | None = None
    """Null evaluates after each epoch. The first and the final model are always evaluated."""
    prompts: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=100)] = []
    """Answered at each evaluation, into `samples.jsonl`."""
    sampling: Sampling = Sampling()
    stride: Count | None = None
    """Score plain text in windows of `max_length` tokens that start this many tokens apart."""
    early_stopping: EarlyStopping | None = None


class Resources(Section):
    """These change the speed, never the result."""

    gpus_per_node: Annotated[int, Field(ge=1, le=64)] = 1
    """On a machine without GPUs, the number of CPU ranks."""
    nodes: Count = 1
    zero_stage: Annotated[Auto | Annotated[int, Field(ge=1, le=3)], one_of('"auto", 1, 2 or 3')] = "auto"
    offload: Annotated[
        Literal["auto", "none", "optimizer", "all"] | bool, one_of('"auto", "none", "optimizer", "all", true or false')
    ] = "auto"
    """What lives in host memory. `all` adds the weights and needs stage 3. True is `optimizer`, false is `none`."""
    gradient_checkpointing: Switch = "auto"
    micro_batch_tokens: Annotated[Auto | Count, one_of('"auto" or a whole number above 0')] = "auto"
    """The most tokens in one forward pass. A longer example runs alone."""
    attention: Literal["auto", "flash_attn", "torch", "plain"] = "auto"
    """The kernel for packed examples. `auto` takes the first of these that works."""
    compile: Switch = "auto"
    """Compile each block and the loss. `auto` does so on GPUs."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.nodes != 1:
            refuse("jobs of several nodes are not available in this release; use 1", key="nodes")
        if self.offload == "all" and self.zero_stage in (1, 2):
            refuse('"all" needs zero_stage 3; use that stage, or offload "optimizer"', key="offload")
        return self


class Spec(Section):
    """A fine-tuning job. Only `model` and `data.train` are required."""

    version: Annotated[int, Field(ge=1, le=1), one_of("1, the only version that this release reads")] = 1
    name: Name | None = None
    model: Annotated[
        Annotated[Reference, Tag("<text>")] | Annotated[ModelOptions, Tag("<object>")],
        Discriminator(json_kind, custom_error_type="model", custom_error_message="should be a name or an object"),
    ]
    data: Data
    loss: Loss = CrossEntropyLoss()
    batching: Literal["pack", "pad", "sort"] = "pack"
    """`pack` and `pad` give the same result. `sort` makes each step of examples of similar length."""
    adapter: Lora | None = None
    compression: Annotated[None, one_of("null: compression is not available in this release")] = None
    training: Training = Training()
    checkpoint: Checkpointing = Checkpointing()
    evaluation: Evaluation = Evaluation()
    resources: Resources = Resources()
    priority: Annotated[int, Field(ge=-1000, le=1000)] = 0
    """Higher runs first."""
    max_attempts: Annotated[int, Field(ge=1, le=100)] = 3
    """The most crashes in a row with no new checkpoint between them."""
    metadata: Annotated[dict[str, JsonValue], Field(max_length=100)] = {}
    """Yours: stored and returned as it is."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        needs_eval = {
            "checkpoint.export": self.checkpoint.export == "best",
            "evaluation.early_stopping": self.evaluation.early_stopping is not None,
            "evaluation.stride": self.evaluation.stride is not None,
            "evaluation.every_steps": self.evaluation.every_steps is not None and not self.evaluation.prompts,
        }
        for key, needed in needs_eval.items():
            if needed and not self.data.has_eval:
                refuse("needs evaluation data; set data.eval or data.eval_fraction", key=key)
        if (self.evaluation.stride or 0) > self.data.max_length:
            refuse("would skip text; use a stride of at most data.max_length", key="evaluation.stride")
        if self.batching == "sort" and not self.data.shuffle:
            refuse('"sort" reorders examples, but data.shuffle is false; change one of them', key="batching")
        return self

    @property
    def model_options(self) -> ModelOptions:
        return ModelOptions(name=self.model) if isinstance(self.model, str) else self.model

    @property
    def data_files(self) -> list[str]:
        """The files and folders that the spec names, as it spells them."""
        return [source for source in self.data.train_sources + self.data.eval_sources if isinstance(source, str)]
