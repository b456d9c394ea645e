"""The worker process: a Celery consumer of its own queue, which announces itself for as long as it consumes."""

import ctypes
import logging
import multiprocessing
import os
import secrets
import socket
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from celery import bootsteps, signals
from redis import RedisError

from tuneyard import __version__
from tuneyard.core.broker import TASK, create_celery, queue_name
from tuneyard.core.hardware import visible_gpus
from tuneyard.core.jobs import WorkerRecord
from tuneyard.core.settings import Settings
from tuneyard.core.storage import Storage
from tuneyard.core.store import JobStore
from tuneyard.worker.attempt import Host, take_up_offer

log = logging.getLogger(__name__)


def run_worker(settings: Settings, redis_url: str) -> int:
    """Serve until SIGTERM or SIGINT, on which running jobs checkpoint and go back to the queue."""
    gpus = visible_gpus()
    record = WorkerRecord(
        name=f"{socket.gethostname()}-{secrets.token_hex(3)}",
        host=socket.gethostname(),
        pid=os.getpid(),
        version=__version__,
        gpus=gpus,
        slots=len(gpus) or settings.cpu_slots,
        seen_at=datetime.now(UTC),
    )
    # Celery tells only the main process of a shutdown; its forked pool reads it from shared memory.
    draining = multiprocessing.RawValue(ctypes.c_bool, False)
    host = Host(record, settings, JobStore(redis_url), Storage(settings.storage).create(), lambda: bool(draining.value))

    def start_draining(**_: Any) -> None:
        with suppress(RedisError):
            host.store.withdraw(record.name)
        draining.value = True

    def task(job_id: str, token: int) -> None:
        take_up_offer(host, job_id, token)

    signals.worker_shutting_down.connect(start_draining, weak=False)
    app = create_celery(redis_url)
    app.task(name=TASK)(task)
    app.steps["consumer"].add(_announcer(host))
    worker = app.Worker(
        hostname=record.name,
        queues=[queue_name(record.name)],
        pool="prefork",
        concurrency=record.slots + 1,  # Preparation takes no slot.
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
        quiet=True,
        loglevel="WARNING",
    )
    log.info("%s offers %d %s.", record.name, record.slots, "GPUs" if gpus else "CPU slots")
    worker.start()
    return int(worker.exitcode or 0)


def _announcer(host: Host) -> type:
    class Announcer(bootsteps.StartStopStep):  # type: ignore[misc]
        """Runs on the consumer's own timer, so a worker that has stopped consuming also stops being offered jobs."""

        requires = ("celery.worker.consumer.tasks:Tasks",)
        timer: Any = None

        def start(self, consumer: Any) -> None:
            self.announce()
            self.timer = consumer.timer.call_repeatedly(host.settings.worker_silence_seconds / 4, self.announce)

        def stop(self, consumer: Any) -> None:
            if self.timer is not None:
                self.timer.cancel()

        def announce(self) -> None:
            if not host.is_draining():
                with suppress(RedisError):
                    host.store.announce(host.record)

    return Announcer
