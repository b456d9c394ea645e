"""Reading one job on the event loop. Status polls are most of the traffic, and need no thread."""

import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from tuneyard.core import keys
from tuneyard.core.jobs import Job, JobRecord, Waiting
from tuneyard.core.store import connection_options, job_key


class JobReader:
    def __init__(self, url: str, timeout: float) -> None:
        # One more try, on a new connection: a pooled one may date from before Redis restarted.
        retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
        pool = redis.asyncio.ConnectionPool.from_url(
            url, retry=retry, max_connections=1 << 14, **connection_options(timeout)
        )
        self._redis = redis.asyncio.Redis.from_pool(pool)

    async def find(self, job_id: str) -> Job | None:
        stored = await self._redis.get(job_key(job_id))
        if stored is None:
            return None
        job = JobRecord.model_validate_json(stored)
        reason = await self._redis.hget(keys.WAITING, job_id) if job.is_waiting else None
        return job.public(Waiting.model_validate_json(reason) if reason else None)

    async def close(self) -> None:
        await self._redis.aclose()
