"""Uploading a model to the hub, as one commit that a repeat does not make again."""

import logging
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, errors, is_offline_mode

from tuneyard.core.errors import ErrorCode, RunError
from tuneyard.core.export_report import HubReport
from tuneyard.core.inputs.model_folders import MODEL_CARD
from tuneyard.core.runs import WarningCode
from tuneyard.core.spec import ToHub

from ..runtime.hub import bounded_calls
from ..runtime.hub.failures import causes, failure_of
from ..runtime.reporting import Reporter
from .base_files import terms

log = logging.getLogger(__name__)

_TEMPLATES = "additional_chat_templates"
# What a loader reads. Left over from an earlier model, any of them would be taken for a part of this one.
_LOADED = (
    *("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin", "pytorch_model.bin.index.json"),
    *("config.json", "generation_config.json", "*processor_config.json", "audio_tokenizer_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("tokenizer.model*", "spiece.model", "sentencepiece.bpe.model", "*.tiktoken", "tiktoken.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.*", f"{_TEMPLATES}/*.jinja"),
    *("adapter_config.json", "adapter_model.*", "provenance.json"),
)


def upload(folder: Path, to: ToHub, token: str, reporter: Reporter) -> HubReport:
    if is_offline_mode():
        raise RunError(
            ErrorCode.UPLOAD_REFUSED, "HF_HUB_OFFLINE is set where the upload runs. Unset it, and try again."
        )
    api, files = HfApi(token=token), model_files(folder)
    with bounded_calls(partial(_explain, to.repo, token)):
        api.create_repo(to.repo, private=to.private, exist_ok=True)
        before = api.model_info(to.repo)
        if to.private and not before.private:
            raise RunError(
                ErrorCode.UPLOAD_REFUSED,
                f"{to.repo} exists and is public, so nothing was uploaded. Make it private on the hub, name another "
                "repository, or set to.private to false.",
            )
        if before.private and not to.private:
            message = f"{to.repo} was private already, and stays so. To publish it, change its settings on the hub."
            reporter.warn(WarningCode.EXPORT, message)
        held = (each.path for each in api.list_repo_tree(to.repo, recursive=True) if isinstance(each, RepoFile))
        stale = [path for path in held if path not in files and _is_loaded(path)]
        log.info("Uploading %d files, of %d bytes.", len(files), sum(path.stat().st_size for path in files.values()))
        if stale:
            log.info("Removing an earlier model's %s.", ", ".join(stale))
        additions = [CommitOperationAdd(name, path) for name, path in files.items()]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [*additions, *map(CommitOperationDelete, stale)]
        commit = api.create_commit(
            to.repo, operations, commit_message="Upload a model with Tuneyard", parent_commit=before.sha
        )
    return HubReport(
        repo=to.repo,
        url=f"{_without_credentials(api.endpoint)}/{to.repo}",
        commit=commit.oid,
        private=bool(before.private),
        changed=commit.oid != before.sha,
    )


def model_files(folder: Path) -> dict[str, Path]:
    """They are chosen by name, since a folder may also hold its owner's data and secrets."""
    has_own_code = any(b'"auto_map"' in path.read_bytes() for path in folder.glob("*config.json"))
    others = {folder / MODEL_CARD, *terms(folder), *(folder.glob("*.py") if has_own_code else ())}
    found = {str(path.relative_to(folder)): path for path in (*folder.iterdir(), *folder.glob(f"{_TEMPLATES}/*"))}
    return {
        name: path
        for name, path in sorted(found.items())
        if path.is_file() and not path.name.startswith(".")
        if _is_loaded(name) or path in others
    }


def _is_loaded(path: str) -> bool:
    return any(fnmatchcase(path, each) and path.count("/") == each.count("/") for each in _LOADED)


def _without_credentials(url: str) -> str:
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2]}"


def _explain(repo: str, token: str, error: Exception) -> RunError | None:
    if (failure := _failure_of(error, repo)) is None:
        return None
    # A limit on one project's token is none on the workers' own, so it holds up no other job.
    return RunError(failure.code, failure.message.replace(token, "[hidden]"), failure.retry_after_seconds)


def _failure_of(error: Exception, repo: str) -> RunError | None:
    response = next((each.response for each in causes(error) if isinstance(each, errors.HfHubHTTPError)), None)
    if response is None:
        outage = failure_of(error, "model", repo, xet_call="_upload_xet_files")
        if isinstance(outage, OSError):
            raise outage from error
        return outage if isinstance(outage, RunError) else None
    status, said = response.status_code, response.headers.get("X-Error-Message", "")
    if status in (408, 429) or status >= 500:
        return RunError(ErrorCode.HUB_UNREACHABLE, f"The hub's storage takes no files for {repo} (HTTP {status}).")
    if status in (409, 412):
        return RunError(ErrorCode.HUB_UNREACHABLE, f"Someone else changed {repo} during the upload.")
    if isinstance(error, ValueError) and MODEL_CARD in str(error):
        said = " ".join(str(error).split())
    cause = f"HTTP {status}" + (f": {said[:300].rstrip('.')}" if said else "")
    advice = (
        "Check the name, and that the token may write there: the project's in TUNEYARD_HUB_TOKENS, or for a local run "
        "that of `hf auth login`. Then try again"
        if status in (401, 403, 404)
        else "Mend that, then try again"
    )
    return RunError(ErrorCode.UPLOAD_REFUSED, f"The hub refuses the upload to {repo} ({cause}). {advice}.")
