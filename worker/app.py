"""The worker process: a Celery consumer of its own queue, which announces itself for as long as it consumes."""

import logging
import os
import secrets
import socket
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from typing import Any

from celery import bootsteps, signals
from redis import RedisError

from tuneyard import __version__
from tuneyard.core import llama_cpp
from tuneyard.core.hardware import Gpu, NoGpuError, find_gpus
from tuneyard.core.jobs.workers import SetAside, SetAsideCode, WorkerRecord
from tuneyard.core.launch.rank_group import trainer_environment
from tuneyard.core.launch.warm_start import ForkServer
from tuneyard.core.logs import logging_for
from tuneyard.core.redis import keys
from tuneyard.core.redis.broker import PROBE, TASK, create_celery
from tuneyard.core.settings import Settings
from tuneyard.core.storage import Storage
from tuneyard.core.store.durable_store import DurableStore
from tuneyard.core.store.job_store import JobStore

from .attempts.attempt import take_up_offer
from .host.context import Host
from .host.environment import rank_environment
from .host.health import HealthWatch
from .host.heartbeat import Heartbeat
from .host.network import own_address
from .host.self_test import find_gpu_fault
from .host.shutdown import Shutdown, handle_sigterm_once
from .tracking.settings import require_tracker_clients

log = logging.getLogger(__name__)


def run_worker(settings: Settings, redis_url: str) -> int:
    """Serve until SIGTERM or SIGINT, on which running jobs checkpoint and go back to the queue."""
    require_tracker_clients()
    heartbeat = Heartbeat.begin()
    gpus, fault = _examine_gpus(settings, redis_url)
    record = WorkerRecord(
        name=f"{socket.gethostname()}-{secrets.token_hex(3)}",
        host=socket.gethostname(),
        pid=os.getpid(),
        version=__version__,
        pool=settings.pool,
        address=str(settings.node_address or own_address(redis_url)),
        gpus=gpus,
        slots=len(gpus) if gpus or fault else settings.cpu_slots,
        preparations=settings.preparations,
        host_memory_mib=settings.host_memory_mib,
        seen_at=datetime.now(UTC),
        set_aside=fault,
    )
    with ExitStack() as cleanup:
        fork_server = None
        if settings.warm_start and record.set_aside is None:
            allowed = rank_environment(os.environ, settings.pass_env)
            environment = trainer_environment(allowed, settings.cache_settings.compiled, [gpu.id for gpu in gpus])
            fork_server = cleanup.enter_context(ForkServer(environment, "cuda" if gpus else "cpu"))
        return _consume(record, settings, redis_url, heartbeat, fork_server)


def _examine_gpus(settings: Settings, redis_url: str) -> tuple[list[Gpu], SetAside | None]:
    try:
        gpus = find_gpus(settings.device)
    except NoGpuError as error:
        message = f"It sees no GPU. {error} Then restart the worker, or set TUNEYARD_DEVICE=cpu to train on its CPU."
        return [], SetAside(code=SetAsideCode.NO_GPU, message=message)
    if gpus:
        # The self-test takes a while, in which CPU workers would take the pool's jobs.
        with suppress(RedisError):
            JobStore(redis_url).workers.note_gpu_pool(settings.pool)
    return gpus, find_gpu_fault(gpus, settings)


def _consume(
    record: WorkerRecord, settings: Settings, redis_url: str, heartbeat: Heartbeat, fork_server: ForkServer | None
) -> int:
    shutdown = Shutdown()
    storage = Storage(settings.storage)
    storage.check_at_start()
    host = Host(record, settings, DurableStore(redis_url, storage), storage, shutdown.has_begun, fork_server)

    def withdraw() -> None:
        with suppress(RedisError):
            host.store.workers.withdraw(record.name)

    def answer_probe() -> None:
        with suppress(RedisError):
            host.store.workers.note_consuming(record.name)

    def task(job_id: str, token: int) -> None:
        with shutdown.passing_on_sigterm(), logging_for(job_id):
            answer_probe()
            take_up_offer(host, job_id, token)

    def on_ready(**_: Any) -> None:
        """Only now has Celery installed its handlers and forked its pool."""
        handle_sigterm_once()
        shutdown.then(withdraw)

    signals.worker_ready.connect(on_ready, weak=False)
    signals.worker_shutting_down.connect(shutdown.begin, weak=False)
    app = create_celery(redis_url)
    app.task(name=TASK)(task)
    app.task(name=PROBE)(answer_probe)
    app.steps["consumer"].add(_announcer(host, heartbeat))
    worker = app.Worker(
        hostname=record.name,
        queues=[keys.queue(record.name)],
        pool="prefork",
        # For each slot a job that trains and one that exports; then preparations, and a stale attempt on its way out.
        concurrency=2 * record.slots + record.preparations + 1,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
        quiet=True,
        loglevel="WARNING",
    )
    log.info("%s offers %d %s.", record.name, record.slots, "GPUs" if record.is_for_gpus else "CPU slots")
    if record.set_aside is not None:
        log.error("%s takes no jobs. %s", record.name, record.set_aside.message)
    worker.start()
    withdraw()  # An announcement that the signal interrupted may have come after the first.
    return int(worker.exitcode or 0)


def _announcer(host: Host, heartbeat: Heartbeat) -> type:
    watch = HealthWatch(host)

    class Announcer(bootsteps.StartStopStep):  # type: ignore[misc]
        """Runs on the consumer's own timer, so a worker that has stopped consuming also stops being offered jobs."""

        requires = ("celery.worker.consumer.tasks:Tasks",)
        timer: Any = None

        def start(self, consumer: Any) -> None:
            watch.start()  # Only now, since Celery has forked its pool.
            self.announce()
            self.timer = consumer.timer.call_repeatedly(host.settings.worker_silence_seconds / 4, self.announce)

        def stop(self, consumer: Any) -> None:
            if self.timer is not None:
                self.timer.cancel()

        def announce(self) -> None:
            if not host.is_draining():
                host.record.tools = [llama_cpp.NAME] * llama_cpp.is_installed(host.settings.llama_cpp)
                with suppress(RedisError):
                    host.record.drain = host.store.workers.announce(host.record)
                    watch.report_if_hung()
                    heartbeat.beat(host.record.set_aside or host.store.workers.fault_of(host.record.name))

    return Announcer
