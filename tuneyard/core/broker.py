"""Celery, as the carrier of invitations. Jobs live in the store, so a lost or repeated message does no harm."""

from celery import Celery

from tuneyard.core.store import SOCKET_TIMEOUT_SECONDS

TASK = "tuneyard.take_up_offer"
# Shows that a worker consumes its queue again.
PROBE = "tuneyard.answer_probe"


def create_celery(redis_url: str) -> Celery:
    # The two clients spell a Unix socket differently.
    if redis_url.startswith("unix://"):
        redis_url = redis_url.replace("unix://", "redis+socket://", 1).replace("?db=", "?virtual_host=")
    app = Celery("tuneyard", broker=redis_url, set_as_current=False)
    app.conf.update(
        # Acknowledged on receipt: redelivery cannot tell a long job from a dead worker, and leases can.
        task_acks_late=False,
        task_ignore_result=True,
        task_publish_retry=False,
        accept_content=["json"],
        worker_disable_prefetch=True,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        # Without timeouts, a frozen Redis blocks a publish for ever.
        broker_transport_options={
            "socket_timeout": SOCKET_TIMEOUT_SECONDS,
            "socket_connect_timeout": SOCKET_TIMEOUT_SECONDS,
        },
    )
    return app
