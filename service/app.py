"""The FastAPI application."""

import gc
import logging
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import uvicorn
from fastapi import FastAPI
from redis import RedisError

from tuneyard import __version__
from tuneyard.core.errors import is_disk_fault, is_disk_full
from tuneyard.core.hosts import is_loopback
from tuneyard.core.redis.connections import connect
from tuneyard.core.settings import Settings
from tuneyard.core.storage import Storage
from tuneyard.core.storage.identity import StorageAwayError
from tuneyard.core.storage.s3_client import S3UnreachableError
from tuneyard.core.store.sweep_store import SweepStore

from .access.directory import Directory
from .access.gate import Gate
from .access.settings import AccessSettings
from .backend.channels import Channels
from .backend.context import Backend
from .backend.links import Links
from .backend.polling import JobReader
from .backend.watching import JobWatcher
from .background import start_upkeep
from .http.bodies import BodyLimit
from .http.errors import documented, install_error_handlers
from .openai_api import routes as openai_routes
from .openapi import DocumentedApp
from .routes import (
    aliases,
    api_keys,
    control,
    dashboard,
    events,
    files,
    jobs,
    lineage,
    linking,
    operations,
    outputs,
    projects,
    sweeps,
    workers,
)
from .sweeps.evidence import Evidence
from .upkeep.redis_disk import RedisDisk
from .upkeep.storage_use import StorageUse
from .upkeep.usage_archive import UsageArchive
from .webhooks.receiver import Receiver
from .webhooks.sender import WebhookSender
from .webhooks.settings import WebhookSettings, signing_key

log = logging.getLogger(__name__)

# How long a request waits for a frozen Redis before it gets a 503.
_REDIS_TIMEOUT_SECONDS = 2


class UnguardedError(Exception):
    """The service would be open to anyone on the network."""


def create_app(settings: Settings, redis_url: str, *, is_exposed: bool = False) -> FastAPI:
    access, senders = AccessSettings(), _senders(WebhookSettings(), redis_url)
    backend = _backend(settings, redis_url, access)
    _open_storage(backend)
    # While storage is away nobody can tell. The gate lets no one in either way.
    with suppress(StorageAwayError):
        if is_exposed and access.admin_key is None and not backend.directory.has_keys:
            raise UnguardedError

    @asynccontextmanager
    async def scheduling(_: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        start_upkeep(backend, redis_url, senders, stop)
        yield
        stop.set()
        await backend.reader.close()
        await backend.channels.close()

    app = DocumentedApp(
        title="Tuneyard",
        version=__version__,
        summary="Upload data, post a spec, follow the job, download the model.",
        docs_url=None,  # Both of these viewers load from another host.
        redoc_url=None,
        lifespan=scheduling,
        responses=documented(422, 503),
        separate_input_output_schemas=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.backend = backend
    app.add_middleware(BodyLimit)
    app.add_middleware(Gate, backend.directory, backend.storage, access, is_exposed)
    install_error_handlers(app)
    for routes in (jobs, control, sweeps, files, events, outputs, linking, api_keys, projects, workers, operations):
        app.include_router(routes.router)
    app.include_router(aliases.router)
    app.include_router(lineage.router)
    app.include_router(openai_routes.router)
    dashboard.add_to(app)
    return app


def _backend(settings: Settings, redis_url: str, access: AccessSettings) -> Backend:
    storage, client = Storage(settings.storage), connect(redis_url, _REDIS_TIMEOUT_SECONDS)
    store = SweepStore(redis_url, storage, _REDIS_TIMEOUT_SECONDS)
    reader = JobReader(redis_url, _REDIS_TIMEOUT_SECONDS)
    return Backend(
        settings=settings,
        store=store,
        storage=storage,
        reader=reader,
        channels=Channels(redis_url, _REDIS_TIMEOUT_SECONDS),
        directory=Directory(storage, client, access.default_limits),
        usage_archive=UsageArchive(storage, client),
        links=Links(client),
        evidence=Evidence(storage.outputs),
        watcher=JobWatcher(reader),
        storage_use=StorageUse(storage, store, client),
        redis_disk=RedisDisk(client, storage, is_ours=settings.manage_redis),
    )


def _open_storage(backend: Backend) -> None:
    """Raises for storage that refuses us. What is only away is waited for, in the background."""
    backend.storage.check_at_start()
    try:
        backend.store.pair_storage()
        backend.storage.blobs.require_writable()
    except (RedisError, StorageAwayError, S3UnreachableError):
        pass
    except OSError as error:
        if not is_disk_full(error) and not is_disk_fault(error):
            raise


def _senders(settings: WebhookSettings, redis_url: str) -> list[WebhookSender]:
    if settings.webhook_secret is None:
        return []
    client, key = connect(redis_url), signing_key(settings.webhook_secret)
    return [WebhookSender(client, Receiver(url, key)) for url in dict.fromkeys(map(str, settings.webhook_urls))]


def serve(settings: Settings, redis_url: str, host: str, port: int) -> None:
    app = create_app(settings, redis_url, is_exposed=not is_loopback(host))
    # Or each full collection would go through all that was imported, while every request waits.
    gc.collect()
    gc.freeze()
    log.info("The API listens at http://%s:%d.", f"[{host}]" if ":" in host else host, port)
    # Open event streams must not hold up a shutdown.
    uvicorn.run(app, host=host, port=port, access_log=False, log_config=None, timeout_graceful_shutdown=2)
