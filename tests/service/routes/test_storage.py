"""Files and outputs over HTTP, from either kind of storage."""

import hashlib
import io
import json
import random
import tarfile
from types import SimpleNamespace

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fastapi import HTTPException
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import release, run
from tests.support.s3 import aws_environment
from tests.support.servers import Command, RedisServer, free_port, wait_until
from tests.support.stored import start_with_outputs
from tuneyard.core.runs import Finished
from tuneyard.core.storage import Storage
from tuneyard.core.storage.s3_client import PART_BYTES
from tuneyard.core.store.durable_store import DurableStore
from tuneyard.service.http.multipart import FilePart

ADMIN_KEY = "an-admin-key-for-the-tests-0123456789"
LIMIT = PART_BYTES + 1000
MULTIPART = "multipart/form-data; boundary=b"
START = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.jsonl"\r\n\r\n'
END = b"\r\n--b--\r\n"


@pytest.fixture(scope="module", params=["folder", "s3"])
def service(request, s3_server, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("service"), free_port()
    root = folder / "storage" if request.param == "folder" else s3_server.new_prefix()
    with RedisServer(folder) as redis:
        settings = {"redis_url": redis.url, "storage": root, "admin_key": ADMIN_KEY, "max_upload_bytes": LIMIT}
        server = Command(["serve", "--port", port], folder, **settings)
        server.environment |= aws_environment(s3_server.port)
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        with server, httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60) as admin:
            wait_until(lambda: admin.get("/readyz").is_success)
            storage = Storage(root)
            with pytest.MonkeyPatch.context() as patch:
                for name, value in aws_environment(s3_server.port).items():
                    patch.setenv(name, value)
                storage.identity.expect(storage.identity.find())
            yield SimpleNamespace(admin=admin, storage=storage, store=DurableStore(redis.url, storage))


@pytest.fixture
def member_of(service, s3):
    clients = []

    def member_of(project):
        secret = service.admin.post("/keys", json={"project": project}).json()["secret"]
        headers = {"Authorization": f"Bearer {secret}"}
        clients.append(httpx.Client(base_url=service.admin.base_url, headers=headers, timeout=60))
        return clients[-1]

    yield member_of
    for client in clients:
        client.close()


def upload(client, content=b"{}"):
    return client.post("/files", files={"file": ("a.jsonl", content)})


def listed(client, **query):
    page = client.get("/files", params=query).json()
    rest = listed(client, **query | {"cursor": page["next_cursor"]}) if page["has_more"] else []
    return [file["id"] for file in page["data"]] + rest


@pytest.mark.slow
def test_a_project_lists_reads_and_deletes_only_its_own_files(service, member_of):
    ours, theirs = member_of("ours"), member_of("theirs")
    ids = [upload(client, b"[%d]" % row).json()["id"] for row, client in enumerate((ours, theirs, ours, ours))]
    assert (listed(ours, limit=2), listed(theirs, limit=1)) == ([ids[3], ids[2], ids[0]], [ids[1]])
    assert listed(service.admin, limit=3)[:4] == ids[::-1]
    path, spec = f"/files/{ids[0]}", {"model": "a/b", "data": {"train": ids[0]}}
    answers = [theirs.get(path), theirs.get(f"{path}/content"), theirs.delete(path), theirs.post("/jobs", json=spec)]
    assert [answer.status_code for answer in answers] == [404, 404, 404, 422]

    job_id = ours.post("/jobs", json=spec).json()["id"]
    assert ((refused := ours.delete(path)).status_code, job_id in refused.text) == (409, True)
    ours.post(f"/jobs/{job_id}/cancel")
    assert (ours.delete(path).status_code, ours.get(path).status_code, listed(ours)) == (204, 404, [ids[3], ids[2]])
    assert service.storage.blobs.read(f"files/{ids[0]}/data/a.jsonl") is None
    assert ours.post(f"/jobs/{job_id}/resume").status_code == 422


@pytest.mark.slow
def test_a_project_stores_and_counts_the_same_bytes_once_and_no_other_learns_of_them(service, member_of):
    def reuse(client, filename="b.txt", sha256=None):
        return client.post("/files/reuse", json={"sha256": sha256 or first["sha256"], "filename": filename})

    def stored(project="sharing"):
        return service.admin.get(f"/projects/{project}").json()["stored_bytes"]

    ours, colleague, theirs, rows = member_of("sharing"), member_of("sharing"), member_of("apart"), b'{"text": "Hi"}'
    service.admin.patch("/projects/sharing", json={"max_stored_bytes": len(rows) + 1}).raise_for_status()
    first = upload(ours, rows).json()
    unknown = reuse(theirs, sha256="0" * 64)
    assert [(each.status_code, each.text) for each in map(reuse, (theirs, service.admin))] == [(404, unknown.text)] * 2
    assert (upload(theirs, rows).status_code, stored("apart")) == (201, len(rows))

    again = colleague.post("/v1/files", files={"file": ("c.jsonl", rows)}, data={"purpose": "fine-tune"}).json()
    files = [first, upload(colleague, rows).json(), again, renamed := reuse(colleague).json()]
    assert (len({file["id"] for file in files}), stored()) == (4, len(rows))
    assert renamed == first | {"id": renamed["id"], "created_at": renamed["created_at"], "filename": "b.txt"}
    assert upload(ours, rows.upper()).status_code == 409
    assert ours.post(f"/files/{renamed['id']}/preview").json()["unavailable"] is None

    colleague.post("/jobs", json={"model": "a/b", "data": {"train": renamed["id"]}}).raise_for_status()
    assert [ours.delete(f"/files/{file['id']}").status_code for file in files] == [204, 204, 204, 409]
    assert (colleague.get(f"/files/{renamed['id']}/content").content, stored()) == (rows, len(rows))
    assert [reuse(ours, name, sha256).status_code for name, sha256 in (("", None), ("a", "../x"))] == [422, 422]
    broken = json.dumps({"sha256": first["sha256"], "filename": "\ud800"})
    assert ours.post("/files/reuse", content=broken, headers={"Content-Type": "application/json"}).status_code == 422


@pytest.mark.slow
def test_a_preview_is_for_the_files_project_and_stays_within_its_memory(member_of):
    ours, theirs = member_of("previewing"), member_of("prying")
    file = upload(ours, b'{"q": "Hi", "team": "a"}').json()
    path, options = f"/files/{file['id']}/preview", {"columns": {"prompt": "q", "response": "team"}}
    assert theirs.post(path, json=options).status_code == 404
    [row] = ours.post(path, json=options).json()["rows"]
    assert row["example"] == [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "a"}]

    texts = pa.DictionaryArray.from_arrays([0] * 128, ["a" * (8 << 20)])  # 1 GiB once it is read.
    pq.write_table(pa.table({"text": texts}), swelling := io.BytesIO(), store_schema=False)
    answer = ours.post(f"/files/{upload(ours, swelling.getvalue()).json()['id']}/preview").json()
    assert "need more memory" in answer["unavailable"]


@pytest.mark.slow
def test_an_upload_is_stored_whole_up_to_the_limit_or_not_at_all(member_of):
    client, content = member_of("large"), random.Random(0).randbytes(LIMIT)

    def post(*chunks):  # With no Content-Length.
        return client.post("/files", content=iter(chunks), headers={"Content-Type": MULTIPART})

    file = upload(client, content).json()
    assert (file["bytes"], file["sha256"]) == (LIMIT, hashlib.sha256(content).hexdigest())
    assert client.get(f"/files/{file['id']}/content").content == content
    for refused in (upload(client, content * 2), post(START, content, b"!", END)):
        assert (refused.status_code, "TUNEYARD_MAX_UPLOAD_BYTES" in refused.text) == (413, True)
    assert [post(START, content).status_code, post(b"nonsense").status_code] == [400, 400]
    assert client.post("/files", data={"file": "text"}, files={"other": b""}).status_code == 422
    assert listed(client) == [file["id"]]


@pytest.mark.slow
def test_a_running_jobs_outputs_are_read_in_parts_and_no_path_leaves_them(service, member_of, tmp_path):
    client, weights = member_of("reader"), bytes(range(100))
    job_id = client.post("/jobs", json={"model": "a/b", "data": {"train": upload(client).json()["id"]}}).json()["id"]
    run(service.store, job_id, Finished())
    metrics = "".join(json.dumps({"kind": "train", "step": step}) + "\n" for step in range(1, 9000))
    files = {"model/weights": weights, "train.log": "one\ntwo\n", "metrics.jsonl": metrics}
    start_with_outputs(service.store, service.storage, job_id, files, tmp_path)
    job, url = f"/jobs/{job_id}", f"/jobs/{job_id}/artifacts/model/weights"

    assert client.get(f"{job}/logs", params={"tail": 1}).text == "two\n"
    assert [row["step"] for row in client.get(f"{job}/metrics?from_step=8998").json()["data"]] == [8998, 8999]
    tag = client.get(url).headers["ETag"]
    for wanted, status, content, shown in [
        ("bytes=10-19", 206, weights[10:20], "bytes 10-19/100"),
        ("bytes=90-", 206, weights[90:], "bytes 90-99/100"),
        ("bytes=99-999", 206, weights[99:], "bytes 99-99/100"),
        ("bytes=-5", 206, weights[95:], "bytes 95-99/100"),
        ("bytes=-500", 206, weights, "bytes 0-99/100"),
        *((ignored, 200, weights, None) for ignored in ("bytes=5-1", "bytes=0-1,5-6", "lines=1-2", "bytes=-")),
    ]:
        answer = client.get(url, headers={"Range": wanted, "If-Range": tag})
        assert (answer.status_code, answer.content, answer.headers.get("Content-Range")) == (status, content, shown)
    assert client.get(url, headers={"Range": "bytes=10-", "If-Range": '"another"'}).content == weights
    for beyond in (client.get(url, headers={"Range": wanted}) for wanted in ("bytes=100-", "bytes=-0")):
        assert (beyond.status_code, beyond.headers["Content-Range"]) == (416, "bytes */100")
    for path in ("%2e%2e/%2e%2e/job.json", "..%2F..%2Fjob.json", "%2Fmodel/weights", "model", "a%00", "x" * 2000):
        assert client.get(f"{job}/artifacts/{path}").status_code == 404
    archive = client.get(client.post(f"{job}/links?path=model").json()["url"]).content
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert tar.extractfile("model/weights").read() == weights

    release(service.store, job_id, Finished())
    assert client.delete(job).status_code == 204
    assert service.storage.job(job_id).read("attempts/1/model/weights") is None


@given(st.lists(st.sampled_from([b"\r\n", b"--", b"-b", b"a", b"\xff"])).map(b"".join), st.integers(1, 40), st.data())
def test_a_multipart_body_gives_its_file_however_it_arrives_and_never_a_part_of_it(content, size, data):
    def read(body):
        chunks = iter([body[start : start + size] for start in range(0, len(body), size)])
        part = FilePart(MULTIPART, lambda: next(chunks, b""), 1000)
        return b"".join(iter(lambda: part.read(7), b""))

    content = content.replace(b"--b", b"--c")
    body = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nfine-tune\r\n' + START + content + END
    assert read(body) == content
    with pytest.raises(HTTPException, match="400"):
        read(body[: data.draw(st.integers(0, len(body) - 3))])


def test_a_resume_is_held_to_what_the_storage_can_do_with_the_new_resources(service, s3):
    spec = {"model": "a/b", "data": {"train": {"dataset": "a/b"}, "from_teacher": {}}}
    job = f"/jobs/{service.admin.post('/jobs', json=spec).json()['id']}"
    service.admin.post(f"{job}/pause")
    response = service.admin.post(f"{job}/resume", json={"resources": {"nodes": 2}})
    expected = (422, "paused") if service.storage.is_remote else (200, "queued")
    assert (response.status_code, service.admin.get(job).json()["status"]) == expected
