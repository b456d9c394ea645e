"""Tiny random models of real architectures, with a byte-level tokenizer."""

import json

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<|endoftext|>", "<|turn|>", "<|done|>"]
END_OF_TEXT, TURN, DONE = range(3)
VOCABULARY = 259  # Odd, so that no rank count divides every tensor.
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

_DENSE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
_GATED = _DENSE | {"intermediate_size": 48, "num_key_value_heads": 2}
FAMILIES = {
    "llama": _GATED | {"tie_word_embeddings": True},
    "gpt2": _DENSE | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "qwen2": _GATED | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": _GATED | {"head_dim": 16},
    "mistral": _GATED | {"sliding_window": 5},
    "gemma2": _GATED
    | {"head_dim": 8, "sliding_window": 7, "attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0}
    | {"query_pre_attn_scalar": 4},
    "gemma3n_text": _GATED
    | {"num_kv_shared_layers": 1, "head_dim": 8, "vocab_size_per_layer_input": VOCABULARY}
    | {"hidden_size_per_layer_input": 16, "laurel_rank": 16, "layer_types": ["full_attention"] * 2},
    "granite": _GATED | {"logits_scaling": 3.0, "attention_multiplier": 0.7, "embedding_multiplier": 2.0},
    "phi": _GATED,
    "opt": _DENSE | {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0, "init_std": 0.1},
    "gpt_neox": _DENSE | {"intermediate_size": 48},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "cohere": _GATED | {"logit_scale": 0.5},
    "mixtral": _GATED | {"num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": _GATED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "bert": _DENSE | {"intermediate_size": 48},
}


def make_tokenizer(*, template=TEMPLATE, **special):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(BPE({token: index for index, token in enumerate(SPECIAL_TOKENS + alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    special = {"eos_token": SPECIAL_TOKENS[END_OF_TEXT]} | special
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def make_model(family, **changes):
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": END_OF_TEXT, "pad_token_id": None}
    config = AutoConfig.for_model(family, **tokens | {"initializer_range": 0.1} | FAMILIES.get(family, {}) | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        # Biases start at 0 and norms at 1, where leaving one out would go unseen.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


class ModelShelf:
    def __init__(self, root):
        self._root = root
        self._folders = {}

    def __call__(self, family, *, tokenizer=None, **changes):
        key = json.dumps([family, tokenizer, changes], sort_keys=True)
        if key not in self._folders:
            folder = self._root / f"{family}-{len(self._folders)}"
            make_model(family, **changes).save_pretrained(folder)
            make_tokenizer(**tokenizer or {}).save_pretrained(folder)
            self._folders[key] = folder
        return self._folders[key]
