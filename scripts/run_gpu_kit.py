#!/usr/bin/env python3
"""Copied to .gpu-kit/run. Unpacks the kit's wheels, and hands over to the checkout's `benchmarks.kit`."""

import argparse
import hashlib
import importlib.util
import os
import sys
import tempfile
import zipfile
from pathlib import Path

KIT = Path(__file__).resolve().parent
ROOT = KIT.parent


def unpack(wheels: list[Path], work: Path) -> Path:
    """Once for each set of wheels. Nothing is installed into the machine's Python."""
    site = work / f"site-{hashlib.sha256(' '.join(wheel.name for wheel in wheels).encode()).hexdigest()[:8]}"
    if not site.exists():
        work.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=work))
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(partial)
        partial.rename(site)
    return site


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--work", type=Path, default=ROOT / "runs/gpu-kit-work")
    work = parser.parse_known_args()[0].work.resolve()
    if not (ROOT / "benchmarks/kit").is_dir():
        sys.exit(f"{KIT.name}/ runs the code of a checkout. Put it in the checkout's root.")

    python, paths, wheels = sys.executable, [ROOT], sorted((KIT / "wheels").glob("*.whl"))
    torch, tag = importlib.util.find_spec("torch"), f"-cp3{sys.version_info.minor}-"
    if torch is not None and any(tag in wheel.name for wheel in wheels if wheel.name.startswith("pydantic_core")):
        paths.append(unpack(wheels, work))
    else:
        python = str(own) if (own := ROOT / ".venv/bin/python").exists() else python
        if torch is None and python == sys.executable:
            sys.exit(f"{python} has no torch. Put the Python that has it first on PATH.")
        print(f"The kit's wheels do not suit {sys.executable}. Using {python} and its own packages.", flush=True)

    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
    # Or each of the many processes would compile the libraries anew.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if torch is not None and not Path(torch.cached).exists() and not os.access(Path(torch.origin).parent, os.W_OK):
        environment["PYTHONPYCACHEPREFIX"] = str(work / "bytecode")
    inputs = ["--work", work, "--tokenizer", KIT / "tokenizer", "--chats", *(KIT / "chats").iterdir()]
    os.execve(python, [python, "-u", "-m", "benchmarks.kit", *map(str, inputs), *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
