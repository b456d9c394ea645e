"""llama.cpp's server with one file loaded, on the CPU and on a socket that only this user can reach."""

import logging
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx

from tuneyard.core import llama_cpp
from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.launch.watchdog import note_work
from tuneyard.core.runs import RunRequest

from .converting import VERSION, failure_of_tool, tool_environment

log = logging.getLogger(__name__)

_OPTIONS = (
    *("--device", "none", "--fit", "off", "--parallel", "1", "--cache-ram", "0"),
    # Without repacking the weights stay in the file, and take no memory of their own.
    *("--no-repack", "--no-warmup", "--no-webui", "--offline", "--jinja"),
)


class Server:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    def call(self, path: str, **body: Any) -> Any:
        note_work()
        response = self._client.post(path, json=body)
        if response.is_error:
            said = response.json()["error"]["message"]
            raise RunError(ErrorCode.EXPORT_CHECK_FAILED, f"{VERSION} loads the model and cannot use it: {said[:300]}")
        return response.json()

    def tokenize(self, text: str, *, add_start: bool = False) -> list[int]:
        return list(self.call("/tokenize", content=text, add_special=add_start, parse_special=True)["tokens"])

    def predict(self, ids: list[int], count: int) -> dict[int, float]:
        """The log-probabilities of the likeliest next tokens, in order."""
        # The server fails on a token that is only part of a character, so it is made to choose a letter.
        choice = {"logit_bias": [[self._letter, 1000]], "temperature": 0}
        (step,) = self.call("/completion", prompt=ids, n_predict=1, n_probs=count, **choice)["completion_probabilities"]
        if any(each["logprob"] is None for each in step["top_logprobs"]):
            message = f"In {VERSION} the model's predictions are not numbers. Try the quantization BF16 or F32."
            raise RunError(ErrorCode.EXPORT_CHECK_FAILED, message)
        return {each["id"]: each["logprob"] for each in step["top_logprobs"]}

    @cached_property
    def _letter(self) -> int:
        return self.tokenize("a")[-1]

    def is_ready(self) -> bool:
        with suppress(httpx.TransportError):
            return self._client.get("/health").is_success
        return False


@contextmanager
def serving(file: Path, context: int, request: RunRequest, scratch: Path) -> Iterator[Server]:
    socket, output = scratch / "llama.sock", scratch / "llama.log"
    socket.unlink(missing_ok=True)
    sizes = ("--ctx-size", context, "--threads", request.cache.cores)
    command = [request.llama_cpp / llama_cpp.SERVER, "--model", file, "--host", socket, *sizes, *_OPTIONS]
    transport = httpx.HTTPTransport(uds=str(socket))
    with (
        output.open("wb") as written,
        subprocess.Popen(list(map(str, command)), env=tool_environment(), stdout=written, stderr=written) as process,
        httpx.Client(transport=transport, base_url="http://localhost", timeout=None, trust_env=False) as client,
    ):
        try:
            server, deadline = Server(client), time.monotonic() + request.stall_seconds
            while process.poll() is None and not server.is_ready():
                if time.monotonic() > deadline:
                    message = f"{VERSION} has not loaded the model in {request.stall_seconds:g} s."
                    raise RunError(ErrorCode.STALLED, f"{message} If it was only slow, raise TUNEYARD_STALL_SECONDS.")
                time.sleep(0.05)
            if process.returncode is None:
                with suppress(httpx.TransportError):  # It has died.
                    yield server
                    return
            status, lines = process.wait(), output.read_text(errors="replace").splitlines()[-40:]
            log.error("The server's last words:\n%s", "\n".join(lines))
            raise failure_of_tool("run", status, lines, ErrorCode.EXPORT_CHECK_FAILED)
        finally:
            process.kill()
