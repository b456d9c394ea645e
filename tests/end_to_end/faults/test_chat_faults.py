"""Chats with a model in a bucket, while Redis loses its data and a worker is killed."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.cluster import Cluster, frozen
from tests.support.openai_sdk import sdk_for
from tests.support.rows import chat_rows, write_jsonl
from tests.support.servers import wait_until
from tests.support.training import tiny_spec

pytestmark = [pytest.mark.slow, pytest.mark.full]


def test_a_server_outlives_redis_and_a_lost_one_is_reported_and_replaced(models, s3, line, tmp_path):
    root, inputs = s3.new_prefix(), s3.new_prefix()
    s3.put_folder(inputs / "model", models("llama"))
    cluster = Cluster(tmp_path, allowed_buckets=inputs, lease_seconds=8, chat_wait_seconds=300)
    cluster.settings["storage"] = cluster.api.environment["TUNEYARD_STORAGE"] = str(root)
    with cluster:
        client, sdk = cluster.client, sdk_for(cluster.url).with_options(max_retries=0)
        worker = cluster.add_worker(cache=tmp_path / "first", cpu_slots=1)
        data = client.upload(write_jsonl(tmp_path / "chats.jsonl", chat_rows(10))).id
        model = f"job:{client.wait(client.submit(tiny_spec(inputs / 'model', data)).id).id}"

        def ask(suffix=""):
            options = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
            return sdk.chat.completions.create(model=model + suffix, **options).choices[0].message.content

        answer, server = ask(), next(client.jobs()).id
        assert ask(":base") != answer
        cluster.redis.lose_data()
        cluster.wait_until_ready()
        assert (ask(), next(client.jobs()).id) == (answer, server)

        with frozen(cluster.ranks(server)):
            waiting = ThreadPoolExecutor(1).submit(ask)
            wait_until(lambda: cluster.store.channels.pubsub_channels("tuneyard:chat:*"))
            worker.kill()
        cluster.add_worker(cache=tmp_path / "second", cpu_slots=1)
        # Whether the silence or the lease's end shows first.
        if error := waiting.exception(120):
            assert (type(error), error.code) == (openai.InternalServerError, "server_stopped")
        assert (ask(), ask("@2"), client.job(server).error.code) == (answer, answer, "worker_lost")
