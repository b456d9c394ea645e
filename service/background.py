"""All that a replica does beside answering requests."""

import threading
from collections.abc import Sequence
from functools import partial

from tuneyard.core.inputs.locations import Locator
from tuneyard.core.redis.broker import create_celery
from tuneyard.core.redis.connections import connect
from tuneyard.core.store.durable_store import DurableStore

from .backend.context import Backend
from .scheduling.scheduler import Scheduler
from .sweeps.stopping import EarlyStopper
from .upkeep import retention
from .upkeep.periodic import repeat
from .upkeep.servers import tend_servers
from .upkeep.spec_review import SpecReview
from .webhooks.outbox import Outbox
from .webhooks.sender import WebhookSender

# An upload that is alive is never silent for nearly as long.
_LEFTOVER_SECONDS = 3600


def start_upkeep(backend: Backend, redis_url: str, senders: Sequence[WebhookSender], stop: threading.Event) -> None:
    settings, store, storage, directory = backend.settings, backend.store, backend.storage, backend.directory
    scheduler = Scheduler(
        DurableStore(redis_url, storage),
        create_celery(redis_url),
        settings,
        directory.quotas,
        backend.full_projects,
    )
    threading.Thread(target=scheduler.run, args=(stop,), name="scheduler", daemon=True).start()
    repeat("Checking storage", store.pair_storage, 1, stop, checks_storage=True)
    repeat("Keeping Redis writable", backend.redis_disk.keep_writable, 0.25, stop)
    repeat("Reading the API keys", directory.refresh, 0.5, stop)
    repeat("Keeping the GPU totals", backend.usage_archive.catch_up, 5, stop)
    repeat("Measuring what is stored", backend.storage_use.measure, 1, stop)
    repeat("Reviewing refused specs", SpecReview(Locator(settings, storage, store)).review, 1, stop)
    repeat("Saving aliases", store.save_aliases, 1, stop)
    repeat("Cancelling sweeps", store.finish_cancellations, 1, stop)
    repeat("Stopping hopeless members", EarlyStopper(store, storage.outputs, backend.evidence).review, 2, stop)
    repeat("Clearing away servers", partial(tend_servers, store), 2, stop)
    repeat("Clearing leftovers", partial(storage.clear_leftovers, _LEFTOVER_SECONDS), _LEFTOVER_SECONDS, stop)
    if (days := settings.checkpoint_retention_days) is not None:
        expire = partial(retention.expire_checkpoints, store, storage, days)
        repeat("Deleting old checkpoints", expire, retention.round_seconds(days), stop)
    repeat("Keeping the webhooks' copies", Outbox(storage, connect(redis_url), senders).tend, 5, stop)
    for sender in senders:
        repeat("Sending webhooks", sender.deliver, 0.25, stop)
