"""The FastAPI application."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI

from tuneyard import __version__
from tuneyard.core.broker import TASK, create_celery, queue_name
from tuneyard.core.settings import Settings
from tuneyard.core.storage import Storage
from tuneyard.core.store import JobStore
from tuneyard.service.context import Backend
from tuneyard.service.errors import documented, install_error_handlers
from tuneyard.service.routes import events, files, jobs, operations, outputs
from tuneyard.service.scheduler import Scheduler


def create_app(settings: Settings, redis_url: str) -> FastAPI:
    backend = Backend(settings, JobStore(redis_url), Storage(settings.storage).create())
    celery = create_celery(redis_url)

    def invite(worker: str, job_id: str, token: int) -> None:
        celery.send_task(TASK, args=(job_id, token), queue=queue_name(worker), retry=False)

    @asynccontextmanager
    async def scheduling(_: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        scheduler = Scheduler(backend.store, invite, settings)
        threading.Thread(target=scheduler.run, args=(stop,), name="scheduler", daemon=True).start()
        yield
        stop.set()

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
    for routes in (files, jobs, events, outputs, operations):
        app.include_router(routes.router)
    return app


def serve(settings: Settings, redis_url: str, port: int) -> None:
    # Loopback only: anyone who can reach the API can run jobs. Open event streams must not hold up a shutdown.
    uvicorn.run(
        create_app(settings, redis_url), port=port, access_log=False, log_config=None, timeout_graceful_shutdown=2
    )
