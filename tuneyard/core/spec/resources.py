"""What a job runs on."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from .types import Auto, Count, Section, Switch, one_of, refuse

DEFAULT_POOL = "default"
Device = Literal["auto", "cpu", "gpu"]
Pool = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$"),
    one_of("a name of up to 63 letters, digits, dots, dashes and underscores"),
]


class Resources(Section):
    """These keys decide where and how fast a job runs. Any of them can change when it is resumed."""

    device: Device = "auto"
    """The device to train on. `auto` uses a CPU only if the pool, or the machine of `tuneyard train`, has no GPUs."""
    gpus_per_node: Annotated[int, Field(ge=1, le=64)] = 1
    """The number of GPUs on each node. On a CPU, it is the number of training processes (ranks)."""
    nodes: Annotated[int, Field(ge=1, le=1024)] = 1
    """The number of workers that run the job together. `tuneyard train` allows only 1."""
    zero_stage: Annotated[Auto | Annotated[int, Field(ge=1, le=3)], one_of('"auto", 1, 2 or 3')] = "auto"
    """DeepSpeed's ZeRO stage. 1 shards the optimizer state, 2 also the gradients, and 3 also the weights."""
    offload: Annotated[
        Literal["auto", "none", "optimizer", "all"] | bool, one_of('"auto", "none", "optimizer", "all", true or false')
    ] = "auto"
    """What to offload to CPU memory. `all` adds the weights and needs stage 3. True is `optimizer`, false is `none`."""
    gradient_checkpointing: Switch = "auto"
    """Recompute each block's activations in the backward pass, to save memory."""
    micro_batch_tokens: Annotated[Auto | Count, one_of('"auto" or a whole number above 0')] = "auto"
    """The maximum number of tokens that a GPU has of one micro-batch. A longer example runs alone."""
    sequence_parallel: Annotated[Auto | Count, one_of('"auto" or a whole number above 0')] = "auto"
    """The number of GPUs that share each example, which must divide the job's. `auto` is 1 unless the longest example
    needs more."""
    tiled_mlp: Switch = "auto"
    """Run each MLP on an eighth of the tokens at a time, and recompute it, to save memory. It turns `compile` off."""
    offload_activations: Switch = "auto"
    """Keep each block's input in CPU memory until the backward pass. It needs `gradient_checkpointing`."""
    attention: Literal["auto", "triton", "flash_attn", "torch", "plain"] = "auto"
    """The attention kernel for packed examples. `auto` takes the first that works of `flash_attn`, `torch` and `plain`.
    Naming one that is unavailable is an error."""
    compile: Switch = "auto"
    """Use `torch.compile` on each block and the loss. `auto` does so on GPUs, unless the blocks have over four
    different shapes."""
    share_prefixes: Switch = "auto"
    """Compute a prefix that a micro-batch's examples share, such as a system prompt, only once. `auto` does so if that
    saves 5% of the first steps' tokens. It needs packing, and is off for a mixture of experts with a balancing loss."""
    trim_last_block: Switch = "auto"
    """Skip the last block's MLP at positions that do not count in the loss. `auto` does so if they are a tenth of the
    tokens and, in a compiled job, the run is long enough to repay compiling one more graph."""
    pool: Pool = DEFAULT_POOL
    """Only workers with this `TUNEYARD_POOL` train the job."""
    time_limit_minutes: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """After running this long over all its attempts, the job saves a checkpoint and fails. Resuming it restarts the
    count, as does each `tuneyard train`."""

    @property
    def ranks(self) -> int:
        return self.gpus_per_node * self.nodes

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.offload == "all" and self.zero_stage in (1, 2):
            refuse('"all" needs zero_stage 3; use that stage, or offload "optimizer"', key="offload")
        if self.sequence_parallel != "auto" and self.ranks % self.sequence_parallel:
            message = f"{self.sequence_parallel} does not divide the job's {self.ranks} GPUs"
            refuse(f'{message}; change gpus_per_node or nodes, or use "auto"', key="sequence_parallel")
        if self.offload_activations is True and self.gradient_checkpointing is False:
            refuse("it needs gradient_checkpointing; turn that on, or this off", key="offload_activations")
        return self
