"""Telling whose configuration a file is, and converting it."""

from . import axolotl, llama_factory, trl
from .config import Config, ConfigError, read_config
from .draft import Draft, Options
from .leftovers import account_for_the_rest

_CONVERTERS = {"axolotl": axolotl.convert, "llama_factory": llama_factory.convert, "trl": trl.convert}
_AXOLOTL = ("base_model", "sequence_len", "num_epochs")
_LLAMA_FACTORY = ("stage", "finetuning_type", "cutoff_len", "template", "dataset_dir", "lora_rank", "dataset")
_TRL = ("model_name_or_path", "dataset_name", "per_device_train_batch_size", "num_train_epochs")


def _tool(config: Config, options: Options) -> str:
    if any(key in config for key in _AXOLOTL) and "model_name_or_path" not in config:
        return "axolotl"
    if any(key in config for key in _TRL):
        return "llama_factory" if any(key in config for key in _LLAMA_FACTORY) else "trl"
    if "distributed_type" in config:
        raise ConfigError(f"{options.path} only launches a run; give the run's own file, and num_processes as --gpus")
    raise ConfigError(
        f"{options.path} is no configuration that can be converted: it has neither Axolotl's base_model, nor the "
        "model_name_or_path of LLaMA-Factory and TRL"
    )


def convert(options: Options) -> Draft:
    config = read_config(options.path)
    draft = Draft(config, _tool(config, options), options)
    _CONVERTERS[draft.tool](draft)
    draft.settle()
    account_for_the_rest(draft)
    return draft
