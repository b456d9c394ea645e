"""Talking to a job's model, which the service runs."""

import time
from collections.abc import Callable
from typing import Any

import click

from tuneyard.client import Answer, Client, InvalidRequestError, UnavailableError
from tuneyard.core.text import printable

_RETRY_SECONDS = 2
# These pass by themselves, and soon.
_WAITED_OUT = ("model_loading", "overloaded")


class RemoteConversation:
    """As the trainer's `Conversation`."""

    def __init__(self, client: Client, model: str, *, system: str | None, job_system: str | None, raw: bool) -> None:
        """`job_system` is the message that the job trained with."""
        self._client, self._model, self._raw = client, model, raw
        self._has_own_system = system is not None
        if raw and self._has_own_system:
            raise click.ClickException("Plain text has no system message. Leave --system out.")
        system = job_system if system is None else system
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []
        self.is_chat = not raw

    def clear(self) -> None:
        self._turns = []

    def answer(
        self, text: str, write: Callable[[str], None], *, temperature: float | None, max_new_tokens: int
    ) -> list[str]:
        turns, notes = [*self._turns, {"role": "user", "content": text}], []
        while True:
            messages = [*self._opening, *turns] if self.is_chat else turns[-1:]
            try:
                answer = self._ask(messages, write, temperature=temperature, max_tokens=max_new_tokens, raw=self._raw)
                break
            except InvalidRequestError as error:
                if error.code == "plain_text_only" and self.is_chat and not self._has_own_system:
                    self.is_chat = False
                elif error.code == "context_length_exceeded" and self.is_chat and len(turns) > 1:
                    # Half of them, so that the answer has room too.
                    turns, notes = (
                        turns[2 * ((len(turns) + 1) // 4) :],
                        ["The oldest turns no longer fit the model's context."],
                    )
                else:
                    raise
        self._turns = [*turns, {"role": "assistant", "content": answer.text}]
        return [*notes, f"Cut off after {answer.completion_tokens:,} tokens."] if answer.is_cut_off else notes

    def _ask(self, messages: list[dict[str, str]], write: Callable[[str], None], **options: Any) -> Answer:
        while True:
            try:
                return self._client.chat(self._model, messages, on_text=write, **options)
            except UnavailableError as error:
                if error.code not in _WAITED_OUT:
                    raise
                click.secho(f"[{printable(str(error).removesuffix(' Try again.'))} Waiting.]", dim=True, err=True)
                time.sleep(_RETRY_SECONDS)
