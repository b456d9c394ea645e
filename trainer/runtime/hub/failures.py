"""Whose fault a failed call to the hub is.

A job waits without end on `hub_unreachable`. So that is only for what time or the operator cures, whichever repository
the job names.
"""

import errno
import os
import re
import traceback
from collections.abc import Iterator
from json import JSONDecodeError
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, errors

from tuneyard.core.errors import ErrorCode, RunError

from .retries import GaveUpError, asked_wait, is_network_error

Kind = Literal["model", "dataset"]

_MISSING = {"model": ErrorCode.MODEL_NOT_FOUND, "dataset": ErrorCode.DATA_NOT_FOUND}
_DENIED = {"model": ErrorCode.MODEL_ACCESS_DENIED, "dataset": ErrorCode.DATA_NOT_FOUND}
_NO_ID_ADVICE = {
    "model": "Check the spelling of the hub id or folder",
    "dataset": "Give a path as a plain string",
}
_REVISION_ADVICE = {
    "model": "Correct or remove model.revision, or loss.teacher.revision",
    "dataset": "Use a branch, tag or commit",
}
_WHERE = "where the worker or `tuneyard train` runs"
_TOKEN_ADVICE = f"set HF_TOKEN, {_WHERE}, to the token of an account with access"
_NETWORK_ADVICE = "Check the network, or set HF_ENDPOINT to a mirror"
_PROXY_ADVICE = f"Check HTTPS_PROXY and NO_PROXY {_WHERE}"
# Not "Invalid username or password", which is what a caller with no token hears of any missing repository.
_BAD_TOKEN = re.compile(r"invalid credentials|invalid (user )?token|token\b.*\b(expired|revoked|failed)", re.IGNORECASE)
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EIO, errno.EFBIG)


def failure_of(error: Exception, kind: Kind, name: str, xet_call: str = "xet_get") -> Exception | None:
    """What to raise in its place. None if it has nothing to do with the hub. `xet_call` moves the large files."""
    # The client wraps most causes as a miss of its cache.
    chain = list(causes(error))
    what = f"the {kind} {name}"
    if isinstance(error, errors.HFValidationError):
        message = f"No {kind} {name} was found, and that is not a hub id, such as owner/name. {_NO_ID_ADVICE[kind]}."
        return RunError(_MISSING[kind], message)
    if constants.is_offline_mode() and isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled):
        message = f"The hub cache lacks {what}, and HF_HUB_OFFLINE is set. Download it first, or unset that."
        return RunError(_MISSING[kind], message)
    for each in chain:
        if isinstance(each, GaveUpError | errors.HfHubHTTPError) and each.response is not None:
            return _from_answer(each, each.response, kind, name)
    if cause := next((each for each in chain if is_network_error(each)), None):
        return _outage(what, *_from_network(cause))
    if isinstance(error, GaveUpError):
        advice = f"Check SSL_CERT_FILE, SSL_CERT_DIR and the proxy's address {_WHERE}"
        return _outage(what, f"its client cannot start: {type(error.__cause__).__name__}", advice)
    if any(isinstance(each, errors.FileMetadataError | JSONDecodeError) for each in chain):
        return _outage(what, "what answers is not a hub", "Check HF_ENDPOINT, and any proxy or firewall")
    if isinstance(error, OSError) and str(error).startswith("Consistency check failed"):
        return _outage(what, "a download broke off", _NETWORK_ADVICE)
    if any(frame.f_code.co_name == xet_call for frame, _ in traceback.walk_tb(error.__traceback__)):
        return _from_xet(error, what)
    return None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _from_answer(error: Exception, response: Any, kind: Kind, name: str) -> RunError:
    status, what = response.status_code, f"the {kind} {name}"
    said, wait = response.headers.get("X-Error-Message", ""), asked_wait(response.headers)
    if status == 429 or response.headers.get("X-Error-Code") == "EgressLimitReached":
        advice = f"Wait, or set HF_TOKEN, {_WHERE}, to the token of an account with higher limits"
        return _outage(what, f"its rate limit is reached: HTTP {status}", advice, wait, is_rate_limit=True)
    if isinstance(error, GaveUpError):
        return _outage(what, f"HTTP {status}", "Wait for it, or set HF_ENDPOINT to a mirror", wait)
    if status == 407:
        return _outage(what, "the proxy asks for credentials", _PROXY_ADVICE)
    if status == 401 and _BAD_TOKEN.search(said):
        return _outage(what, "it refuses the token as invalid or expired", f"Replace or unset HF_TOKEN {_WHERE}")
    host, is_explained = response.url.host, said or "X-Error-Code" in response.headers
    if status in (401, 403) and host != urlsplit(constants.ENDPOINT).hostname and not is_explained:
        # The hub gave access by sending the client there. A signed link has run out, or a firewall is in the way.
        return _outage(what, f"its file server {host} answers HTTP {status}", "Check that no firewall blocks that host")

    if isinstance(error, errors.GatedRepoError):
        return RunError(_DENIED[kind], f"The {kind} {name} is gated. Accept its terms on the hub, and {_TOKEN_ADVICE}.")
    if isinstance(error, errors.DisabledRepoError) or status == 451:
        return RunError(_DENIED[kind], f"The hub has disabled access to {what}. Ask its owner, or use another.")
    if status == 403:
        reason = f": {said[:200].rstrip('.')}" if said else ""
        return RunError(
            _DENIED[kind], f"The hub forbids reading {what} (HTTP 403{reason}). To read it, {_TOKEN_ADVICE}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        message = f"The {kind} {name} has no such revision. {_REVISION_ADVICE[kind]}."
    elif isinstance(error, errors.EntryNotFoundError):
        file = unquote(response.url.path.rpartition("/")[2])
        message = f"The {kind} {name} lacks its file {file} on the hub. Use another revision, or ask its owner."
    elif status in (401, 404):
        message = f"No {kind} {name} was found. Check the spelling of its name; if it is private, {_TOKEN_ADVICE}."
    else:
        message = f"The hub refuses the request for {what} (HTTP {status}). Check its name and its revision."
    return RunError(_MISSING[kind], message)


def _from_network(error: BaseException) -> tuple[str, str]:
    """The cause and the fix. The error's own text stays out, as it may quote a token."""
    name = type(error).__name__
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "its TLS certificate is not trusted", f"Set SSL_CERT_FILE, {_WHERE}, to the authority that signed it"
    if name == "ProxyError":
        return "the proxy refuses the connection", _PROXY_ADVICE
    if name == "LocalProtocolError":
        return "a header cannot be sent", f"Check HF_TOKEN for stray characters {_WHERE}"
    return name, _NETWORK_ADVICE


def _from_xet(error: Exception, what: str) -> Exception:
    """Its errors come from Rust, with only their text to go by."""
    found = re.search(r"\(os error (\d+)\)", str(error))
    if (number := int(found[1]) if found else getattr(error, "errno", None)) in _DISK_ERRORS:
        return OSError(number, os.strerror(number), constants.HF_HUB_CACHE)
    status = re.search(r"error \((\d{3})\b", str(error))
    cause = f"its Xet storage answers HTTP {status[1]}" if status else "a transfer with its Xet storage failed"
    return _outage(what, cause, f"Check the network, or set HF_HUB_DISABLE_XET=1 {_WHERE}")


def _outage(what: str, cause: str, advice: str, wait: float | None = None, *, is_rate_limit: bool = False) -> RunError:
    asked = "" if wait is None else f" It asks for a wait of {wait:.0f} s."
    message = f"The hub cannot be reached for {what} ({cause}).{asked} {advice}."
    return RunError(ErrorCode.HUB_UNREACHABLE, message, wait, is_rate_limit)
