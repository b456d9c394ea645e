"""`tuneyard chat`: trying a finished model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem

from tuneyard.core.text import printable_lines

from ..remote.connecting import connect
from ..remote.ids import complete_job, find_job, looks_like_job
from ..remote.options import trust_option
from ..terminal.extras import require

if TYPE_CHECKING:
    from tuneyard.trainer.generation.conversation import Conversation

    from ..remote.chatting import RemoteConversation

_MODEL = "model"
_CLEAR = "/clear"


def _complete(context: click.Context, argument: click.Parameter, begun: str) -> list[CompletionItem]:
    return (begun and complete_job(context, argument, begun)) or [CompletionItem(begun, type="dir")]


@click.command()
@click.argument("name", metavar="MODEL", shell_complete=_complete)
@click.argument("prompt", required=False)
@click.option("--system", help="The system message. [default: a job's data.system]")
@click.option("--temperature", type=click.FloatRange(0, 100), help="0 is greedy. [default: the model's]")
@click.option("--max-new-tokens", type=click.IntRange(1), default=512, show_default=True)
@click.option("--raw", is_flag=True, help="Continue each prompt as plain text, even if the model has a chat template.")
@click.option("--base", is_flag=True, help="Talk to the model that the job started from.")
@trust_option
def chat(
    name: str,
    prompt: str | None,
    system: str | None,
    temperature: float | None,
    max_new_tokens: int,
    raw: bool,
    base: bool,
    trust_remote_code: bool,
) -> None:
    """Talk to a finished model.

    MODEL is a job or JOB@STEP, which the service runs, or a run's or a model's folder, which runs here.
    With PROMPT, it answers that and ends.
    A model without a chat template continues each prompt as text.
    """
    job, _, step = name.partition("@")
    conversation: Conversation | RemoteConversation
    if looks_like_job(job) and not Path(name).exists():
        conversation = _on_the_service(job, step, base, system, raw)
    elif base:
        raise click.ClickException("--base is for a job; name the base model's own folder instead")
    else:
        conversation = _on_this_machine(Path(name), system, raw, trust_remote_code)
    if prompt is None and sys.stdin.isatty():
        _converse(conversation, temperature, max_new_tokens)
    else:
        for text in [prompt] if prompt is not None else filter(str.strip, sys.stdin):
            _answer(conversation, text.rstrip("\r\n"), temperature, max_new_tokens)


def _local_model(folder: Path) -> Path:
    from tuneyard.core.inputs.model_folders import has_weights, is_checkpoint

    if not folder.is_dir():
        raise click.ClickException(f"{folder} is neither a folder nor a job's id")
    if is_checkpoint(folder):
        raise click.ClickException(f"{folder} is a checkpoint; make a model of it with `tuneyard export`")
    for candidate in (folder, folder / _MODEL):
        if has_weights(candidate):
            return candidate.resolve()
    raise click.ClickException(f"{folder} holds no model; name a finished run's folder, or the {_MODEL}/ in it")


def _on_this_machine(folder: Path, system: str | None, raw: bool, trust_remote_code: bool) -> Conversation:
    require("worker")
    from tuneyard.trainer.runtime.libraries import importing

    folder = _local_model(folder)
    with importing():
        from tuneyard.trainer.generation.conversation import Conversation

    return Conversation(folder, system=system, raw=raw, trust_remote_code=trust_remote_code)


def _on_the_service(name: str, step: str, base: bool, system: str | None, raw: bool) -> RemoteConversation:
    from ..remote.chatting import RemoteConversation

    client = connect()
    job = client.job(find_job(client, name))
    model = f"job:{job.id}" + (f"@{step}" if step else "") + (":base" if base else "")
    trained_with = job.spec.get("data", {}).get("system")
    return RemoteConversation(client, model, system=system, job_system=trained_with, raw=raw)


def _converse(conversation: Conversation | RemoteConversation, temperature: float | None, max_new_tokens: int) -> None:
    from tuneyard.client import ClientError
    from tuneyard.core.errors import RunError

    what = f"{_CLEAR} starts anew" if conversation.is_chat else "It continues your text"
    click.echo(f"{what}. Ctrl-C stops an answer, and Ctrl-D ends.", err=True)
    for text in _typed_lines():
        if text.strip() == _CLEAR:
            conversation.clear()
            continue
        try:
            _answer(conversation, text, temperature, max_new_tokens)
        except KeyboardInterrupt:
            click.echo()
        except (RunError, ClientError) as error:
            click.echo(printable_lines(f"Error: {error}"), err=True)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` its editing and history.
    while True:
        try:
            text = input("\n> ")
        except KeyboardInterrupt:
            # One that was meant for an answer, and came too late, must not end the chat.
            click.echo("\nCtrl-D ends.", err=True)
        except EOFError:
            click.echo()
            return
        else:
            if text.strip():
                yield text


def _answer(
    conversation: Conversation | RemoteConversation, text: str, temperature: float | None, max_new_tokens: int
) -> None:
    def write(piece: str) -> None:
        click.echo(printable_lines(piece), nl=False)

    notes = conversation.answer(text, write, temperature=temperature, max_new_tokens=max_new_tokens)
    click.echo()
    for note in notes:
        click.echo(click.style(f"[{note}]", dim=True), err=True)
