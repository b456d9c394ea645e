"""The API and CPU images, built by buildah and run as compose.yaml says, in a network namespace of their own.

They are built on a stand-in for their base, and Redis is this machine's, so that no registry is needed.
"""

import json
import os
import secrets
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from tests.deployment.tools import ROOT, TOOLS, attempt, compose_project, compose_services, run
from tests.support.cluster import send
from tests.support.plain_loop import load_plain
from tests.support.rows import chat_rows, read_jsonl, write_jsonl
from tests.support.servers import TUNEYARD, wait_until
from tests.support.training import tiny_spec

pytestmark = pytest.mark.timeout(3600)

UID = 10001
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


class Buildah:
    def __init__(self, folder):
        self.folder = folder
        self.command = ["buildah", f"--root={folder}/store", f"--runroot={folder}/run", "--storage-driver=vfs"]

    def __call__(self, *arguments):
        return run(*self.command, *arguments).strip()

    def import_base(self):
        container = self("from", "scratch")
        self("copy", container, TOOLS / "base", "/")
        # The package indexes are reached as this machine reaches them.
        self("copy", container, CERTIFICATES, "/usr/local/share/host.crt")
        path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        trust = [f"--env={name}=/usr/local/share/host.crt" for name in ("PIP_CERT", "MAMBA_SSL_VERIFY")]
        self("config", "--env", path, *trust, container)
        self("commit", "--rm", container, "base")
        container = self("from", "scratch")
        self("copy", container, shutil.which("micromamba"), "/bin/micromamba")
        self("commit", "--rm", container, "conda")

    def build(self, target, *options):
        options += ("--build-arg=BASE_IMAGE=localhost/base", "--build-arg=CONDA_IMAGE=localhost/conda")
        options += ("--pull-never", "--isolation=chroot", "--format=docker")
        self(
            "build",
            f"--file={ROOT}/docker/Dockerfile",
            f"--target={target}",
            f"--tag=tuneyard-{target}",
            *options,
            ROOT,
        )

    def container(self, image):
        return Container(self, image)


class Container:
    def __init__(self, buildah, image):
        self._buildah = buildah
        self.name = buildah("from", "--pull-never", "--add-host=redis:127.0.0.1", image)
        self.config = json.loads(buildah("inspect", "--type=image", image))["Docker"]["config"]
        self.options = []

    def command(self, *words):
        return [*self._buildah.command, "run", "--isolation=chroot", *self.options, self.name, "--", *words]


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    buildah = Buildah(folder)
    try:
        buildah.import_base()
        yield buildah
    finally:
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def api(buildah):
    buildah.build("api")
    return buildah.container("tuneyard-api")


@pytest.fixture(scope="module")
def worker(buildah):
    wheels = buildah.folder / "wheels"
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", wheels, f"torch=={version('torch')}")
    buildah.build("worker-cpu", f"--volume={wheels}:/wheels:ro", "--build-arg=TORCH_SOURCE=--find-links=/wheels")
    return buildah.container("tuneyard-worker-cpu")


def test_the_worker_image_has_a_llama_cpp_that_runs(worker):
    assert "is installed" in run(*worker.command("tuneyard", "install-llama-cpp"))
    run(*worker.command("/opt/llama.cpp/bin/llama-server", "--version"))


@pytest.fixture
def project(api, tmp_path):
    """A clone in which docker/secrets.sh has been run, with buildah playing `docker`."""
    (compose_project(tmp_path) / "docker").mkdir()
    script = shutil.copy(ROOT / "docker/secrets.sh", tmp_path / "docker")
    docker = tmp_path / "docker/docker"
    docker.write_text(f'#!/bin/sh\n[ "$1" = build ] && exit\nshift 6\nexec {shlex.join(api.command("sh"))} "$@"\n')
    docker.chmod(0o755)
    (tmp_path / ".env").write_text("API_ADDRESS=127.0.0.1:8000\n")
    run(script, env=os.environ | {"PATH": f"{docker.parent}:{os.environ['PATH']}"})
    return tmp_path


@pytest.fixture
def network():
    """The start of a command that runs in it. It has loopback alone."""
    name = f"tuneyard-check-{secrets.token_hex(4)}"
    run("ip", "netns", "add", name)
    try:
        run("ip", "-netns", name, "link", "set", "lo", "up")
        yield ["nsenter", f"--net=/run/netns/{name}"]
    finally:
        run("ip", "netns", "delete", name)


@contextmanager
def started(log, command, **options):
    with log.open("ab") as file:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            send([*process.children(recursive=True), process], signal.SIGKILL)
        process.wait()
        print(log.read_text()[-3000:])


def terminate(process):
    """As an engine does: SIGTERM to the container's first process alone."""
    (first,) = (each for each in process.children(recursive=True) if each.name() == "tini")
    assert first.uids().real == UID
    first.terminate()
    return process.wait(120)


def test_the_api_image_has_no_torch_and_is_not_root(api):
    assert run(*api.command("id", "-u")).strip() == str(UID)
    assert "No module named 'torch'" in attempt(*api.command("python", "-c", "import torch")).stderr
    assert attempt(*api.command("touch", "/opt/venv/x")).returncode != 0
    print(run(*api.command("du", "-shx", "/opt/venv")))


def test_the_secrets_are_private_and_keep_what_was_there(project):
    env = project / ".env"
    assert stat.S_IMODE(env.stat().st_mode) == 0o600
    assert env.read_text().startswith("API_ADDRESS=127.0.0.1:8000\nTUNEYARD_REDIS_PASSWORD=")
    assert not list(project.glob(".env.*"))


def test_the_worker_image_can_compile(worker):
    script = "import torch; print(torch.compile(lambda x: x.sin() + 1)(torch.zeros(9)).sum().item())"
    assert run(*worker.command("python", "-c", script)).strip() == "9.0"
    assert run(*worker.command("pip", "check")).startswith("No broken")
    print(run(*worker.command("du", "-shx", "/opt/venv")))


def test_a_job_goes_through_the_images_and_a_stop_of_its_worker(api, worker, project, network, models):
    shutil.copytree(models("llama"), project / "volumes/models/tiny")
    (project / "settings.env").write_text("TUNEYARD_ALLOWED_ROOTS=/data/models\n")
    services = compose_services(project)
    # The API too must see a model that is named by its path.
    services["api"]["volumes"].append({"source": "models", "target": "/data/models"})
    commands = {}
    for name, container in {"api": api, "worker": worker}.items():
        container.options = [f"--env={key}={value}" for key, value in services[name]["environment"].items()]
        for volume in services[name]["volumes"]:
            (folder := project / "volumes" / volume["source"]).mkdir(exist_ok=True)
            run("chown", "-R", f"{UID}:{UID}", folder)
            container.options.append(f"--volume={folder}:{volume['target']}")
        commands[name] = [*network, *container.command(*container.config["Entrypoint"], *container.config["Cmd"])]
    redis = services["redis"]["environment"] | {
        "PATH": f"{Path(sys.executable).parents[1]}/redis/bin:{os.environ['PATH']}"
    }

    def is_healthy(container):
        return attempt(*network, *container.command(*container.config["Healthcheck"]["Test"][1:])).returncode == 0

    def tuneyard(*arguments, key=services["api"]["environment"]["TUNEYARD_ADMIN_KEY"]):
        return run(*network, *TUNEYARD, *arguments, env=os.environ | {"TUNEYARD_API_KEY": key}, cwd=project).strip()

    def events():
        lines = (line for line in (project / "worker.log").read_text().splitlines() if line.startswith("{"))
        return [(line["event"], line["reason"]) for line in map(json.loads, lines) if "event" in line]

    with ExitStack() as running:
        assert not is_healthy(api)
        running.enter_context(
            started(project / "redis.log", [*network, *services["redis"]["command"]], env=redis, cwd=project)
        )
        wait_until(
            lambda: (
                attempt(*network, "sh", "-c", services["redis"]["healthcheck"]["test"][1], env=redis).returncode == 0
            )
        )
        assert "NOAUTH" in attempt(*network, "redis-cli", "ping", env={"PATH": redis["PATH"]}).stdout
        server = running.enter_context(started(project / "api.log", commands["api"]))
        first = running.enter_context(started(project / "worker.log", commands["worker"]))
        wait_until(lambda: is_healthy(api) and is_healthy(worker))
        assert "key" in attempt(*network, *TUNEYARD, "list").stderr

        key = tuneyard("keys", "create", "--project", "bots")
        write_jsonl(project / "train.jsonl", chat_rows(8))
        spec = tiny_spec(
            "/data/models/tiny",
            "train.jsonl",
            training={"max_steps": 400, "batch_size": 2},
            checkpoint={"every_steps": 400},
        )
        (project / "spec.json").write_text(json.dumps(spec))
        job_id = tuneyard("submit", "spec.json", key=key)
        wait_until(lambda: any(path.stat().st_size for path in project.glob("volumes/storage/**/metrics.jsonl")))
        began = time.monotonic()
        assert terminate(first) == 0
        print(f"The worker stopped in {time.monotonic() - began:.1f} s.")
        assert (("checkpointed", None) in events(), events()[-1]) == (True, ("requeued", "drain"))

        running.enter_context(started(project / "worker.log", commands["worker"]))
        tuneyard("logs", job_id, "--follow", key=key)
        tuneyard("download", job_id, "--output", "out", key=key)
        assert [row["step"] for row in read_jsonl(project / "out/metrics.jsonl")] == list(range(1, 401))
        assert not load_plain(project / "out/model").lm_head.weight.equal(load_plain(models("llama")).lm_head.weight)

        metrics_key = services["api"]["environment"]["TUNEYARD_METRICS_KEY"]
        scrape = run(
            *network,
            "curl",
            "-sf",
            "--noproxy",
            "*",
            "-H",
            f"Authorization: Bearer {metrics_key}",
            "127.0.0.1:8000/metrics",
        )
        run(TOOLS / "promtool", "check", "metrics", input=scrape)
        assert 'tuneyard_attempts_ended_total{reason="drain"} 1.0' in scrape
        assert terminate(server) in (0, 128 + signal.SIGTERM)
