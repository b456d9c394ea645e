"""The FastAPI application."""

import gc
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI

from tuneyard import __version__
from tuneyard.core.broker import create_celery
from tuneyard.core.durable_store import DurableStore
from tuneyard.core.settings import Settings
from tuneyard.core.storage import Storage
from tuneyard.service.context import Backend
from tuneyard.service.errors import documented, install_error_handlers
from tuneyard.service.polling import JobReader
from tuneyard.service.routes import control, events, files, jobs, operations, outputs
from tuneyard.service.scheduler import Scheduler

# How long a request waits for a frozen Redis before it gets a 503.
_REDIS_TIMEOUT_SECONDS = 2


def create_app(settings: Settings, redis_url: str) -> FastAPI:
    storage = Storage(settings.storage).create()
    reader = JobReader(redis_url, _REDIS_TIMEOUT_SECONDS)
    backend = Backend(settings, DurableStore(redis_url, storage, _REDIS_TIMEOUT_SECONDS), storage, reader)

    @asynccontextmanager
    async def scheduling(_: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        scheduler = Scheduler(DurableStore(redis_url, storage), create_celery(redis_url), settings)
        threading.Thread(target=scheduler.run, args=(stop,), name="scheduler", daemon=True).start()
        yield
        stop.set()
        await reader.close()

    app = FastAPI(
        title="Tuneyard",
        version=__version__,
        summary="Upload data, post a spec, follow the job, download the model.",
        lifespan=scheduling,
        responses=documented(422, 503),
        separate_input_output_schemas=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.backend = backend
    install_error_handlers(app)
    for routes in (jobs, control, files, events, outputs, operations):
        app.include_router(routes.router)
    return app


def serve(settings: Settings, redis_url: str, port: int) -> None:
    app = create_app(settings, redis_url)
    # Or each full collection would go through all that was imported, while every request waits.
    gc.collect()
    gc.freeze()
    # Loopback only: anyone who can reach the API can run jobs. Open event streams must not hold up a shutdown.
    uvicorn.run(app, port=port, access_log=False, log_config=None, timeout_graceful_shutdown=2)
