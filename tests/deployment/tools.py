"""The programs of `make deployment-check`, which scripts/install-deployment-tools.sh puts in .tools."""

import json
import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"
PROGRAMS = TOOLS / "conda/bin"


def attempt(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def compose_project(folder):
    """The Compose files in a folder of their own, away from any .env of the checkout."""
    for path in ROOT.glob("compose*.yaml"):
        shutil.copy(path, folder)
    return folder


def compose(folder, *arguments):
    return attempt(PROGRAMS / "docker-compose", *arguments, cwd=folder, env={"PATH": os.environ["PATH"]})


def compose_services(folder):
    """As Compose would start them. Its output doubles each dollar sign, so that it could be read again."""
    done = compose(folder, "config", "--format", "json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout.replace("$$", "$"))["services"]
