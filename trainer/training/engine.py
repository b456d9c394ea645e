"""The DeepSpeed engine, behind the few operations that the loop needs. Each of them is collective."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

import deepspeed
import torch
from deepspeed import utils as zero
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from tuneyard.core.errors import ErrorCode, RunError, Work
from tuneyard.core.launch.watchdog import note_work
from tuneyard.core.spec import Training

from ..batching.micro_batch import MicroBatch
from ..building.model import BuiltModel
from ..checkpoints.format import WEIGHT, Checkpoint, in_parallel, tensor_key
from ..checkpoints.shard_writer import Shard, TensorSlice
from ..compression.quantized_layer import QuantizedLayer
from ..modeling.structure import blocks
from ..objectives.module import Output, TrainingModule
from ..objectives.sequence_loss import SequenceLoss
from ..planning.memory import MOMENTS, Execution
from ..runtime.failures import doing
from ..runtime.ranks import Ranks
from .bf16_optimizer import LeanBf16Optimizer
from .optimizers import build_optimizer, clip, total_norm

# A leaf's gradients are reduced by a backward hook. It fires too often on a block that runs twice, and never on one
# that returns a list.
_NO_LEAVES = ("dory", "hrm_text", "openai-gpt")


def _deepspeed_config(training: Training, execution: Execution, ranks: int) -> dict[str, Any]:
    stage = execution.stage_in_effect(ranks, in_fp32=training.precision == "fp32")
    zero_options: dict[str, Any] = {
        "stage": stage,
        "reduce_bucket_size": execution.bucket,
        "allgather_bucket_size": execution.bucket,
    }
    to_host = {"device": "cpu", "pin_memory": execution.pinned}
    if execution.offload != "none":
        zero_options["offload_optimizer"] = to_host
    if execution.offload == "all":
        zero_options["offload_param"] = to_host
    if execution.zero_stage == 3:
        # DeepSpeed's own linear function would break the compiled graph.
        zero_options |= {"memory_efficient_linear": False, "overlap_comm": False}
        zero_options["sub_group_size"] = execution.sub_group
    return {
        # A step has as many micro-batches as its examples need, so the loop says where it ends.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": training.max_grad_norm if stage else 0,  # Without ZeRO it would not tell the norm.
        "bf16": {
            "enabled": training.precision != "fp32",
            # Stage 1 would otherwise hold all of a micro-batch's bf16 gradients beside the fp32 sums.
            "immediate_grad_update": True,
            # The norm shows the same, with no further reading of the gradients and wait for the device.
            "check_grad_overflow": False,
        },
        # Sums in bf16 would make the result depend on the micro-batch size and on the rank count.
        "data_types": {"grad_accum_dtype": "fp32"},
        **({"communication_data_type": "fp32"} if execution.reduces_in_fp32(ranks) else {}),
        "zero_optimization": zero_options,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},
    }


def _quantized_layers(model: PreTrainedModel) -> list[QuantizedLayer]:
    return [module for module in model.modules() if isinstance(module, QuantizedLayer)]


def _make_blocks_leaves(model: PreTrainedModel) -> None:
    """Have ZeRO-3 gather each block whole: its children may be compiled, skipped or read directly."""
    leaves = [] if model.config.model_type in _NO_LEAVES else blocks(model)
    for leaf in [*leaves, *_quantized_layers(model)]:
        zero.set_z3_leaf_module(leaf, True)
    # A leaf is released when its input's gradient arrives, which is too early if the input has none.
    model.enable_input_require_grads()


def _partition(model: PreTrainedModel, config: dict[str, Any]) -> None:
    """From the main rank's host memory, a parameter at a time. `initialize` would put the whole model on each GPU."""
    dtype = torch.bfloat16 if config["bf16"]["enabled"] else torch.float32
    for parameter in model.parameters():
        if parameter.is_floating_point():  # peft keeps adapters in fp32.
            parameter.data = parameter.data.to(dtype)
    deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=dtype)


def _gather_adapted_layers(model: PreTrainedModel) -> None:
    """peft's wrapper for token rows reads its children's parameters without calling them. So does `as_exported`."""
    in_leaves = {module for leaf in zero.get_z3_leaf_modules(model) for module in leaf.modules()}
    # As leaves, they would return a view, which some models change in place.
    adapted = [module for module in model.modules() if isinstance(module, LoraLayer) and module not in in_leaves]
    for layer in (model.get_input_embeddings(), model.get_output_embeddings(), *adapted):
        for child in layer.children():
            for parameter in child.parameters():
                deepspeed.zero.register_external_parameter(layer, parameter)


def _note_backward_pass(_block: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
    """A GPU's backward pass runs in a thread that the watchdog does not see, and can outlast its patience."""
    if arguments and arguments[0].requires_grad:
        arguments[0].register_hook(lambda _: note_work())


class Engine:
    @doing(Work.LOADING)
    def __init__(
        self, module: TrainingModule, built: BuiltModel, training: Training, execution: Execution, ranks: Ranks
    ) -> None:
        self.module = module
        self.ranks = ranks
        self.execution = execution
        self._is_partitioned = execution.zero_stage == 3
        self._parameters = built.trainable()
        self.shapes = {name: list(parameter.shape) for name, parameter in self._parameters.items()}
        self._moments = MOMENTS[training.optimizer]
        self._optimizer = build_optimizer(self._parameters.values(), training)
        self.state_bytes = 4 * (1 + len(self._moments)) * sum(each.numel() for each in self._parameters.values())
        zero.logger.setLevel(logging.ERROR)
        config = _deepspeed_config(training, execution, ranks.count)
        self._has_zero, self._max_grad_norm = config["zero_optimization"]["stage"] > 0, training.max_grad_norm
        for parameter in () if self._has_zero else self._parameters.values():
            parameter.data = parameter.data.contiguous()  # As its flat copy would be, for checkpoints.
        with redirect_stdout(io.StringIO()):  # Its bf16 optimizer prints memory figures at any log level.
            if self._is_partitioned:
                _make_blocks_leaves(built.model)
                _partition(built.model, config)
            self._engine, *_ = deepspeed.initialize(model=module, optimizer=self._optimizer, config=config)
        if self._is_partitioned:
            _gather_adapted_layers(built.model)
        if isinstance(self._engine.optimizer, BF16_Optimizer):
            self._engine.optimizer.__class__ = LeanBf16Optimizer  # DeepSpeed takes no class for it.
        if ranks.count == 1 and (isinstance(self._engine.optimizer, BF16_Optimizer) or not self._has_zero):
            # It would copy the gradients out and back, to sum them with no others.
            self._engine.enable_backward_allreduce = False
        for block in blocks(built.model) if execution.gradient_checkpointing else ():  # As every long example has.
            block.register_forward_pre_hook(_note_backward_pass)
        self._create_optimizer_state()
        # Stage 3 has a weight only while its block runs, so there each micro-batch rounds it.
        self._rounded_once_a_step = [] if self._is_partitioned else _quantized_layers(built.model)
        self._round_weights()

    def _round_weights(self) -> None:
        for layer in self._rounded_once_a_step:
            layer.hold()

    @property
    def _partitions(self) -> list[torch.Tensor]:
        """The fp32 weights that this rank updates, which ZeRO has made flat."""
        if not self._has_zero:
            return list(self._parameters.values())
        if self._is_partitioned:
            return self._engine.optimizer.fp32_partitioned_groups_flat  # type: ignore[no-any-return]
        return [group["params"][0] for group in self._optimizer.param_groups]

    def _create_optimizer_state(self) -> None:
        """Ahead of the first step, so that a checkpoint can be read into it, and that step needs what all others do."""
        for flat in self._partitions:
            self._optimizer.state[flat] = {moment: torch.zeros_like(flat) for moment in self._moments}
            self._optimizer.state[flat]["step"] = torch.zeros((), device=flat.device)

    def forward(self, batch: MicroBatch, sequence_loss: SequenceLoss | None = None) -> Output:
        note_work()
        with doing(Work.FORWARD_BACKWARD if self.module.training else Work.EVALUATION):
            return self._engine(batch, sequence_loss)  # type: ignore[no-any-return]

    @doing(Work.FORWARD_BACKWARD)
    def backward(self, loss: torch.Tensor) -> None:
        # DeepSpeed averages over ranks, but each loss is already a share of the whole step's.
        self._engine.backward(loss * self.ranks.count)

    @doing(Work.OPTIMIZER_STEP)
    def step(self, learning_rate: float) -> float:
        """Update the weights, and return the gradient's norm before clipping."""
        if self._is_partitioned:
            self._require_reduced_gradients()
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        norm = self._step_with_zero() if self._has_zero else self._step_in_place()
        self._round_weights()
        return norm

    def _step_with_zero(self) -> float:
        self._engine.step()
        norm = float(self._engine.get_global_grad_norm())
        # DeepSpeed reports a norm that isn't finite as -1.
        return norm if norm >= 0 else math.nan

    def _step_in_place(self) -> float:
        gradients = []
        for parameter in self._parameters.values():
            if parameter.grad is None:  # It still decays and moves, as it would in a flat partition.
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        if math.isfinite(norm := total_norm(gradients)):
            clip(gradients, norm, self._max_grad_norm)
            self._engine.step()
        return norm

    def _require_reduced_gradients(self) -> None:
        """DeepSpeed would throw away a gradient that came after its block's hook, and go on."""
        if late := [name for name, parameter in self._parameters.items() if parameter.grad is not None]:
            message = f"ZeRO stage 3 misses this model's gradients, such as {late[0]}. Set resources.zero_stage to 2."
            raise RunError(ErrorCode.MODEL_UNSUPPORTED, message)

    def shards(self) -> Iterator[Shard]:
        """Not collective. Over all ranks, they hold each value of each trained parameter once."""
        partitions = self._partitions
        for number, (name, parameter) in enumerate(self._parameters.items()):
            place = self._locate(parameter) if self._has_zero else (number, 0, 0, parameter.numel())
            partition, offset, start, length = place
            if length > 0:
                flat, whole = partitions[partition], tuple(self.shapes[name])
                shape = whole if length == math.prod(whole) else (length,)
                for kind in (WEIGHT, *self._moments):
                    values = (flat.detach() if kind == WEIGHT else self._optimizer.state[flat][kind]).view(-1)
                    yield Shard(TensorSlice(tensor_key(name, kind), start, shape), values[offset : offset + length])

    def _locate(self, parameter: Any) -> tuple[int, int, int, int]:
        """This rank's run of it: which partition has it and where, where it starts in the parameter, and its length.

        DeepSpeed's getters would gather from all ranks, or else copy offloaded values to the GPU.
        """
        if self._is_partitioned:
            optimizer = self._engine.optimizer
            partition, offset, padded = optimizer.grad_position[optimizer.get_param_id(parameter)]
            start = padded * self.ranks.index
            return partition, offset, start, min(padded, parameter.ds_numel - start)
        if (mapping := parameter._hp_mapping) is None:
            return 0, 0, 0, 0
        here = mapping.hp_fragment_address
        return mapping.param_group_index, here.start, mapping.lp_fragment_address.start, here.numel

    @doing(Work.LOADING)
    def restore(self, checkpoint: Checkpoint) -> None:
        """Take up a checkpoint whose weights the model had, in its own precision, when the engine was built."""
        in_parallel(lambda each: checkpoint.read_into(each.values, each.piece.key, each.piece.start), self.shards())
        for flat in self._partitions:
            self._optimizer.state[flat]["step"].fill_(checkpoint.manifest.state.step)

    def close(self) -> None:
        self._engine.destroy()
