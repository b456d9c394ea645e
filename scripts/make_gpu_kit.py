"""Write .gpu-kit/: what a GPU machine with no network needs to test and measure this checkout.

See docs/performance.md.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.workloads import CHAT_MODEL

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / ".gpu-kit"
MOST_MIB = 56
PYTHON = "3.12"
CUDA_MAJOR = 13
# What a PyTorch image lacks. It may have peft and typing-extensions, but older than the others need.
WHEELS = (
    *("absl-py", "annotated-types", "bitsandbytes", "compressed-tensors", "datasets", "dill", "et-xmlfile", "hjson"),
    *("liger-kernel", "loguru", "multiprocess", "openpyxl", "peft", "protobuf", "pydantic", "pydantic-core"),
    *("pydantic-settings", "python-dotenv", "rapidfuzz", "tenacity", "tensorboard", "torchao", "trl"),
    *("typing-extensions", "typing-inspection", "webencodings"),
)
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


def pip(*arguments: object) -> None:
    options = ["--quiet", "--no-deps", "--constraint", ROOT / "constraints.txt"]
    if subprocess.run([sys.executable, "-m", "pip", *map(str, [*arguments, *options])]).returncode:
        sys.exit("pip could not get the kit's wheels. The kit is made on a machine that reaches a package index.")


def gather_wheels(folder: Path) -> None:
    platforms = [f"--platform={name}" for name in PLATFORMS]
    pip("download", "--dest", folder, "--only-binary=:all:", f"--python-version={PYTHON}", *platforms, *WHEELS)
    pip("wheel", "--wheel-dir", folder, "deepspeed")  # It is published as source, and builds to plain Python.
    drop_other_platforms(next(folder.glob("bitsandbytes-*.whl")))


def drop_other_platforms(wheel: Path) -> None:
    """bitsandbytes has a library for each version of CUDA, ROCm and XPU: nine tenths of its size."""
    unwanted = re.compile(rf"libbitsandbytes_(?!cpu|cuda{CUDA_MAJOR})")
    whole = wheel.rename(wheel.with_suffix(".whole"))
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(wheel, "w") as target:
        for member in source.infolist():
            content = source.read(member)
            if member.filename.endswith(".dist-info/RECORD"):
                content = "".join(line for line in content.decode().splitlines(True) if not unwanted.search(line))
            if not unwanted.search(member.filename):
                target.writestr(member, content)
    whole.unlink()


def write_kit(folder: Path, chats: Path) -> float:
    """Returns its size in MiB."""
    for name in ("wheels", "tokenizer", "chats"):
        (folder / name).mkdir(parents=True)
    shutil.copyfile(chats, folder / "chats" / chats.name)
    for name in TOKENIZER_FILES:
        shutil.copyfile(hf_hub_download(CHAT_MODEL, name), folder / "tokenizer" / name)
    gather_wheels(folder / "wheels")
    shutil.copyfile(ROOT / "scripts/run_gpu_kit.py", folder / "run")
    (folder / "run").chmod(0o755)
    return sum(path.stat().st_size for path in folder.rglob("*")) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=Path, default=ROOT / "examples/demo/pirate.jsonl", help="for the real job")
    chats = parser.parse_args().chats.expanduser()
    if not chats.is_file():
        sys.exit(f"{chats} is not a file. Name a file of chats, or leave CHATS out for the examples'.")
    with tempfile.TemporaryDirectory() as scratch:
        size = write_kit(Path(scratch, "kit"), chats)
        if size >= MOST_MIB:
            sys.exit(f"The kit would take {size:.1f} MiB, and must stay under {MOST_MIB}. Give it fewer chats.")
        shutil.rmtree(KIT, ignore_errors=True)
        shutil.move(Path(scratch, "kit"), KIT)
    print(f"Wrote {KIT.name}/, {size:.1f} MiB. Copy it with the checkout, and there run {KIT.name}/run.")


if __name__ == "__main__":
    main()
