"""The commands that set up a spec, an editor and a shell."""

import json
import os
import re
import shlex
from pathlib import Path

import click
from click.shell_completion import get_completion_class

from tuneyard.core.presets import presets

SCHEMA_FILE = "tuneyard.schema.json"

# By METHOD, for a configuration that does not show its own.
_LOSSES = {"chat": "cross_entropy"} | {name: name for name in ("dpo", "simpo", "orpo", "kto", "grpo")}
_METHODS = "\b\nMethods:\n" + "\n".join(f"  {name:14} {preset.summary}" for name, preset in presets().items())


def _schema() -> str:
    from tuneyard.core.spec.parsing import spec_schema

    return json.dumps(spec_schema(), indent=2)


def _fill(text: str, key: str, name: str, spec_folder: Path) -> str:
    """Put a name in place of the first value of `key`, and keep the comment after it."""
    if Path(name).exists() and not Path(name).is_absolute():
        name = os.path.relpath(Path(name).parent.resolve() / Path(name).name, spec_folder.resolve())
    # JSON's strings are YAML's too.
    written = name if re.fullmatch(r"[\w./-]*[a-z][./][\w./-]*\w", name, re.I) else json.dumps(name, ensure_ascii=False)
    return re.sub(rf"^( *{key}: )\S+", lambda found: found[1] + written, text, count=1, flags=re.MULTILINE)


def _write_spec(output: Path, text: str) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    (output.parent / SCHEMA_FILE).write_text(f"{_schema()}\n")
    output.write_text(f"# yaml-language-server: $schema={SCHEMA_FILE}\n{text}", encoding="utf-8")


@click.command(epilog=_METHODS)
@click.argument("method", metavar="[METHOD]", type=click.Choice(list(presets())), required=False)
@click.option("--data", type=click.Path(), help="The training data.")
@click.option("--model", help="A hub id, a folder, or job:<id>.")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), default="spec.yaml", show_default=True)
@click.option(
    "--from",
    "config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="CONFIG",
    help="Convert this configuration of Axolotl, LLaMA-Factory or TRL.",
)
@click.option("--gpus", type=click.IntRange(1, 65_536), help="With --from: how many GPUs it trained on.")
@click.option(
    "--example-tokens",
    type=click.IntRange(min=1),
    help="With --from, if it packs examples: their mean length, which `tuneyard check` shows.",
)
def init(
    method: str | None,
    data: str | None,
    model: str | None,
    output: Path,
    config: Path | None,
    gpus: int | None,
    example_tokens: int | None,
) -> None:
    """Write a commented spec to start from: for METHOD (chat by default), or from another trainer's configuration.

    The spec's JSON Schema is put beside it, for an editor to complete and check its keys.
    """
    from tuneyard.core.spec.parsing import parse_spec, parse_yaml

    if output.suffix.lower() == ".json":
        raise click.UsageError("a starting spec is YAML, for its comments; end --output in .yaml")
    if output.exists():
        raise click.ClickException(f"{output} exists and would be overwritten; use another --output")
    if config is not None:
        from ..importing.converting import convert
        from ..importing.draft import Options
        from ..importing.writing import report, spec_text

        if method not in (None, *_LOSSES):
            raise click.UsageError(f"with --from, METHOD is one of {', '.join(_LOSSES)}")
        draft = convert(Options(config, output.parent, _LOSSES.get(method or ""), gpus, example_tokens, model, data))
        _write_spec(output, spec_text(draft))
        click.echo("\n".join([*report(draft), ""]))
        first_step = f"Fill in {', '.join(draft.blanks())}" if draft.blanks() else None
    elif gpus or example_tokens:
        raise click.UsageError("--gpus and --example-tokens describe the run of --from; name its configuration")
    else:
        text = presets()[method or "chat"].text
        for key, name in (("train", data), (r"model(?::\n +name)?", model)):
            text = text if name is None else _fill(text, key, name, output.parent)
        parse_spec(parse_yaml(text))
        _write_spec(output, text)
        first_step = None if data else "Put your file under data.train"
    advice = f"{first_step}, then see" if first_step else "See"
    click.echo(f"Wrote {output}. {advice} what it would train on: tuneyard check {shlex.quote(str(output))}")


@click.command()
def schema() -> None:
    """Print the spec's JSON Schema."""
    click.echo(_schema())


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands, job ids and spec keys.

    \b
    In ~/.bashrc or ~/.zshrc:  eval "$(tuneyard completion bash)"  (or zsh)
    For fish:                  tuneyard completion fish > ~/.config/fish/completions/tuneyard.fish
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(
        completer(click.get_current_context().find_root().command, {}, "tuneyard", "_TUNEYARD_COMPLETE").source()
    )
