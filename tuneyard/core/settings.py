"""The operator's settings, read from `TUNEYARD_*` environment variables."""

import os
import re
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, IPvAnyAddress, PlainValidator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from .endpoints import Endpoint, read_endpoints
from .hardware import host_memory_mib
from .hosts import DEFAULT_PORT
from .llama_cpp import default_folder
from .spec.resources import DEFAULT_POOL, Device, Pool
from .spec.s3_urls import SCHEME, S3Url
from .spec.serving import DEFAULT_IDLE_SECONDS, IdleSeconds

DEFAULT_STALL_SECONDS = 600

_DATA_CACHE_BYTES = 50 << 30


def default_home() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "tuneyard"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tuneyard"


@cache
def _default_compile_cache() -> Path:
    """Not in the home or the cache, which machines may share: compilers that write to one NFS folder break."""
    folder = Path(tempfile.gettempdir(), f"tuneyard-compiled-{os.getuid()}")
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    # Its code is loaded and run, and anyone could have made a folder of that name.
    found = folder.lstat()
    is_ours = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022
    return folder if is_ours else Path(tempfile.mkdtemp(prefix="tuneyard-compiled-"))


def _split_on(separators: str) -> BeforeValidator:
    def split(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return [part.strip() for part in re.split(f"[{separators}]", value) if part.strip()]

    return BeforeValidator(split)


# For a list whose items hold no spaces.
SPLIT_WORDS = _split_on(r",\s")


def _folder(value: Any) -> Path:
    if "://" in str(value):
        raise ValueError("should be a folder, not a URL")
    return Path(value).expanduser().absolute()


def _folder_or_bucket(value: Any) -> Path | S3Url:
    return S3Url.parse(str(value)) if "://" in str(value) else _folder(value)


def _bucket(value: Any) -> S3Url:
    return S3Url.parse(str(value) if "://" in str(value) else SCHEME + str(value))


def _tokens_by_project(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [re.fullmatch(r"([a-z0-9][a-z0-9_-]*)=([!-~]+)", each) for each in re.findall(r"[^,\s]+", value)]
    if not all(pairs):
        raise ValueError("should be like support=hf_...,research=hf_..., with a project's name before each token")
    return {pair[1]: pair[2] for pair in pairs if pair}


_Folder = Annotated[Path, BeforeValidator(_folder)]


class CacheSettings(BaseModel):
    """The part of the settings that the trainer sees."""

    folder: Path
    compiled: Path = Field(default_factory=_default_compile_cache)
    cores: int
    refresh: bool = False
    max_data_bytes: int = _DATA_CACHE_BYTES


class PreparationLimits(BaseModel):
    """What preparing one job may take of a worker that others share."""

    memory_mib: int
    seconds: float
    step_seconds: float
    unpacked_bytes: int
    rows: int
    compression_ratio: int


class FromEnvironment(BaseSettings):
    """A value is never repeated in an error, since it may be a secret."""

    model_config = SettingsConfigDict(env_prefix="TUNEYARD_", env_ignore_empty=True, hide_input_in_errors=True)


class Settings(FromEnvironment):
    url: str = f"http://127.0.0.1:{DEFAULT_PORT}"
    api_key: str | None = Field(default=None, repr=False)

    redis_url: str | None = Field(default=None, repr=False)
    storage: Annotated[Path | S3Url, NoDecode, PlainValidator(_folder_or_bucket)] = Field(
        default_factory=lambda: default_home() / "storage"
    )
    storage_patience_seconds: float = Field(default=600, ge=0)
    max_upload_bytes: int = Field(default=50 << 30, ge=1)
    checkpoint_retention_days: float | None = Field(default=None, ge=0)
    allowed_roots: Annotated[list[_Folder], NoDecode, _split_on(":")] = []
    allowed_buckets: Annotated[list[Annotated[S3Url, PlainValidator(_bucket)]], NoDecode, _split_on(",")] = []
    allow_remote_code: bool = False
    require_safetensors: bool = False
    grader_endpoints: Annotated[dict[str, Endpoint], NoDecode, BeforeValidator(read_endpoints)] = {}
    hub_tokens: Annotated[dict[str, str], NoDecode, BeforeValidator(_tokens_by_project)] = Field(default={}, repr=False)
    lease_seconds: float = Field(default=20, ge=1)
    preemption: bool = False
    priority_between_projects: bool = False
    manage_redis: bool = False
    gpu_pools: Annotated[list[Pool], NoDecode, SPLIT_WORDS] = []
    chat_wait_seconds: float = Field(default=50, ge=1)
    chat_idle_seconds: IdleSeconds = DEFAULT_IDLE_SECONDS

    stop_grace_seconds: float = Field(default=120, ge=0)
    stall_seconds: float = Field(default=DEFAULT_STALL_SECONDS, ge=2)
    device: Device = "auto"
    host_memory_gib: float | None = Field(default=None, ge=0.001, le=1e9)
    cpu_slots: int = Field(default=2, ge=0)
    warm_start: bool = True
    pool: Pool = DEFAULT_POOL
    node_address: IPvAnyAddress | None = None
    pass_env: Annotated[list[str], NoDecode, SPLIT_WORDS] = []
    llama_cpp: _Folder = Field(default_factory=default_folder)
    preparations: int = Field(default=4, ge=1, le=64)
    preparation_memory_gib: float = Field(default=4, ge=0.001, le=1e9)
    preparation_seconds: float = Field(default=24 * 3600, ge=1)
    preparation_step_seconds: float = Field(default=120, ge=1)
    max_unpacked_bytes: int = Field(default=100 << 30, ge=1)
    max_data_rows: int = Field(default=10_000_000, ge=1)
    max_compression_ratio: int = Field(default=500, ge=1)

    cache: _Folder = Field(default_factory=_default_cache)
    compile_cache: _Folder | None = None
    data_cores: int = Field(default_factory=usable_cores, ge=1)
    refresh_data: bool = False
    max_data_cache_bytes: int = Field(default=_DATA_CACHE_BYTES, ge=0)

    @property
    def worker_silence_seconds(self) -> float:
        """After this long without a sign of life a worker gets no offers, and an offer is taken back."""
        return self.lease_seconds / 2

    @property
    def host_memory_mib(self) -> int:
        return host_memory_mib() if self.host_memory_gib is None else round(1024 * self.host_memory_gib)

    @property
    def preparation_limits(self) -> PreparationLimits:
        return PreparationLimits(
            memory_mib=round(1024 * self.preparation_memory_gib),
            seconds=self.preparation_seconds,
            step_seconds=self.preparation_step_seconds,
            unpacked_bytes=self.max_unpacked_bytes,
            rows=self.max_data_rows,
            compression_ratio=self.max_compression_ratio,
        )

    @property
    def cache_settings(self) -> CacheSettings:
        return CacheSettings(
            folder=self.cache,
            compiled=self.compile_cache or _default_compile_cache(),
            cores=self.data_cores,
            refresh=self.refresh_data,
            max_data_bytes=self.max_data_cache_bytes,
        )
