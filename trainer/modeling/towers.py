"""The parts of a model that are for images or sound. Training on text leaves them as they are."""

import re
from collections.abc import Container

import torch
from transformers import PreTrainedConfig, PreTrainedModel

# By class, what lies among a language model's own layers and is passed over when there is only text.
_PASSED_OVER = re.compile(r"CrossAttention\w*Layer$|MultimodalFeatureEmbedding$")
# By name, what no gradient reaches: it only chooses, or it is for an encoder's or an image's states.
_IDLE = re.compile(
    r"\.(indexer|e_score_correction_bias|expert_bias|pooler|encoder_attn\w*|vision_moe|visual_projection|vqmodel)\b"
)
_LANGUAGE_MODEL = re.compile(r"\b(language|text)_model\.")


def towers(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The outermost modules that have another modality's configuration."""
    kinds, embeddings = _other_modalities(model.config), model.get_input_embeddings()

    def within(parent: torch.nn.Module) -> list[torch.nn.Module]:
        is_tower = isinstance(getattr(parent, "config", None), kinds) and embeddings not in parent.modules()
        return [parent] if is_tower else [tower for child in parent.children() for tower in within(child)]

    return within(model) if kinds else []


def _other_modalities(config: PreTrainedConfig) -> tuple[type, ...]:
    text = config.get_text_config()
    # Where the text's settings lie at the top, most sections beside them describe its own layers.
    names = ("vision_config", "audio_config", "perceiver_config") if text is config else config.sub_configs
    sections = (getattr(config, name, None) for name in names)
    return tuple(type(each) for each in sections if isinstance(each, PreTrainedConfig) and type(each) is not type(text))


def set_text_attention(model: PreTrainedModel, name: str) -> None:
    """A tower keeps its own, as it may take no other."""
    has_section = getattr(model.config, "text_config", None) is model.config.get_text_config()
    model.set_attn_implementation({"": name, "text_config": name} if has_section else name)


def freeze_other_modalities(model: PreTrainedModel) -> None:
    """Text never reaches them, but weight decay would, and their moments would take memory."""
    if model.config.get_text_config() is not model.config:
        model.requires_grad_(False)
        for part in (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()):
            if part is not None:
                part.requires_grad_(True)
    passed_over = [module for module in model.modules() if _PASSED_OVER.search(type(module).__name__)]
    for module in (*towers(model), *passed_over):
        module.requires_grad_(False)
    for name, parameter in model.named_parameters() if _is_known(model) else ():
        if _IDLE.search(name):
            parameter.requires_grad_(False)


def _is_known(model: PreTrainedModel) -> bool:
    return type(model).__module__.startswith("transformers.models.")


def _spare_modules(model: PreTrainedModel) -> list[torch.nn.Module]:
    # A model's own code may run its towers on a blank image.
    return [module for tower in towers(model) for module in tower.modules()] if _is_known(model) else []


def spare_parameters(model: PreTrainedModel) -> set[torch.nn.Parameter]:
    """Those that `empty_towers` takes away."""
    return {parameter for module in _spare_modules(model) for parameter in module.parameters(recurse=False)}


def empty_towers(model: PreTrainedModel) -> None:
    """For a model that only reads text from now on. The export takes their weights from the base."""
    for module in _spare_modules(model):
        for name in [name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]:
            delattr(module, name)
        module.extra_repr = str  # type: ignore[method-assign]  # It reads them, and ZeRO-3 prints the model.


def stored_name(name: str, stored: Container[str]) -> str:
    """The first release trained some of these models as their language model alone, whose names are shorter."""
    shorter = _LANGUAGE_MODEL.sub("", name, count=1)
    return shorter if name not in stored and shorter in stored else name
