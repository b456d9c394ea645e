"""Which model a job starts from, and how it is loaded."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, JsonValue, Tag, field_validator

from .types import Count, Name, Reference, Section, json_kind, refuse

# Arguments that would change where or how weights load, or which code runs, behind the trainer's back.
_RESERVED_MODEL_ARGUMENTS = frozenset(
    {"architectures", "attn_implementation", "auto_map", "dtype", "model_type", "quantization_config", "torch_dtype"}
)
# transformers takes these as orders on which files to read, from where, and with whose credentials.
_LOADING_ARGUMENTS = frozenset(
    {"cache_dir", "code_revision", "configuration_files", "force_download", "gguf_file", "local_files_only"}
    | {"name_or_path", "proxies", "return_unused_kwargs", "revision", "subfolder", "token", "transformers_weights"}
    | {"trust_remote_code", "use_auth_token"}
)


def names_hub_kernel(settings: JsonValue, *, is_choice: bool = False) -> bool:
    """transformers takes an implementation such as `org/name` for code to fetch and run, at any depth."""
    if isinstance(settings, dict):
        return any(
            names_hub_kernel(value, is_choice=is_choice or "_implementation" in key) for key, value in settings.items()
        )
    return is_choice and isinstance(settings, str) and "/" in settings


class ContextExtension(Section):
    """A longer context for a model with rotary positions. It is kept in the export."""

    length: Count
    """The new context length in tokens."""
    rope_scaling: Literal["yarn", "linear", "none"] = "yarn"
    """The kind of RoPE scaling. The factor is the new length over the original one."""
    rope_theta: Annotated[float, Field(gt=1)] | None = None
    """A new RoPE base frequency. LongAlign raises it and uses no scaling."""


class ModelOptions(Section):
    name: Reference
    """A hub id, a model's or a checkpoint's folder or `s3://` URL, or `job:<id>` or an alias, with any `@<step>`."""
    revision: Name | None = None
    """A hub branch, tag or commit. Null means `main`. The job keeps the commit that it first resolves to."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model. A service also needs `TUNEYARD_ALLOW_REMOTE_CODE`."""
    arguments: dict[str, JsonValue] = {}
    """Overrides of the model's configuration, such as `{"attention_dropout": 0.1}`. They are kept in the export."""
    special_tokens: list[Name] = []
    """New special tokens. The embeddings grow to hold them."""
    context: ContextExtension | None = None
    """Extend the model's context length."""

    @field_validator("arguments")
    @classmethod
    def _refuse_reserved(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for key in arguments:
            if key in _RESERVED_MODEL_ARGUMENTS or key.startswith("_"):
                refuse("is set by the trainer; remove it", key=key)
            if names_hub_kernel({key: arguments[key]}):
                refuse("would run code from the hub; remove it", key=key)
            if key in _LOADING_ARGUMENTS:
                refuse("is not a setting of the model; remove it. Credentials are the operator's to set", key=key)
        return arguments


Model = Annotated[
    Annotated[Reference, Tag("<text>")] | Annotated[ModelOptions, Tag("<object>")],
    Discriminator(json_kind, custom_error_type="model", custom_error_message="should be a name or an object"),
]


def as_options(model: str | ModelOptions) -> ModelOptions:
    return ModelOptions(name=model) if isinstance(model, str) else model
