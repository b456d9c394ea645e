"""The package as users install it, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

from tests.support.grids import full
from tests.support.plain_loop import load_plain
from tests.support.rows import token_rows, write_jsonl
from tests.support.servers import Up
from tests.support.training import tiny_spec
from tuneyard.client import Client

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ALONE = ("--no-deps", "--no-compile")


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def _away_from_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A git repository of the working tree, and a wheel built from its sdist."""
    folder = tmp_path_factory.mktemp("sources")
    clone = shutil.copytree(
        ROOT, folder / "clone", symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "__pycache__")
    )
    run("git", "init", cwd=clone)
    run("git", "add", ".", cwd=clone)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test", cwd=clone)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone)
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+{clone.as_uri()}"}


def install(folder, *arguments):
    venv.create(folder, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", *arguments, cwd=folder)
    return next(folder.glob("lib/*/site-packages"))


def test_git_installs_the_same_files_as_the_wheel(sources, tmp_path):
    def files(source):
        package = install(tmp_path / source, *ALONE, sources[source]) / "tuneyard"
        return {path.relative_to(package): path.read_bytes() for path in package.rglob("*") if path.is_file()}

    assert Path("trainer/__init__.py") in (from_git := files("git"))
    assert from_git == files("wheel")


@pytest.mark.parametrize("source", ["wheel", full("git")])
def test_an_installed_copy_runs_a_job(sources, models, tmp_path, monkeypatch, source):
    site = install(tmp_path / "env", *ALONE, sources[source])
    # The dependencies are borrowed. Python reads no .pth files there, so the checkout stays out of reach.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    where = run(tmp_path / "env/bin/python", "-c", "import tuneyard.trainer as t; print(t.__file__)", cwd=tmp_path)
    assert Path(where.strip()).resolve().is_relative_to(site.resolve())

    service = Up(tmp_path, command=[tmp_path / "env/bin/tuneyard"], allowed_roots=models("llama"))
    with service, Client(service.url) as client:
        data = client.upload(write_jsonl(tmp_path / "train.jsonl", token_rows(5)))
        job = client.wait(client.submit(tiny_spec(models("llama"), data.id)).id)
        assert job.status == "succeeded", job.error
        client.download(job.id, tmp_path / "download")
    assert not load_plain(tmp_path / "download/model").lm_head.weight.equal(load_plain(models("llama")).lm_head.weight)


def test_the_service_extra_serves_without_torch(sources, tmp_path, monkeypatch):
    site = install(
        tmp_path / "env", "--no-compile", "--constraint", ROOT / "constraints.txt", f"{sources['wheel']}[service]"
    )
    assert not [path.name for path in site.iterdir() if path.name.startswith(("torch", "transformers", "deepspeed"))]
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    tuneyard = tmp_path / "env/bin/tuneyard"
    with Up(tmp_path, workers=0, command=[tuneyard]) as service, Client(service.url) as client:
        assert client.submit({"model": "a/b", "data": {"train": {"dataset": "a/b"}}}).status == "queued"
        dashboard = ROOT / "service/dashboard"
        with httpx.Client(base_url=f"{service.url}/dashboard", trust_env=False) as http:
            for path in filter(Path.is_file, dashboard.rglob("*")):
                assert http.get(str(path.relative_to(dashboard))).content == path.read_bytes(), path
    assert "pip install '.[worker]'" in subprocess.run([tuneyard, "worker"], capture_output=True, text=True).stderr
