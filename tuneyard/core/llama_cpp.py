"""The pinned llama.cpp, and its installer. `python llama_cpp.py FOLDER` runs that before anything else is installed."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

NAME = "llama.cpp"
# conda-forge's later builds, such as 9222, leave out the converter.
BUILD = "8646"
CONVERTER = "bin/convert_hf_to_gguf.py"
QUANTIZER = "bin/llama-quantize"
SERVER = "bin/llama-server"
HOW_TO_INSTALL = "`tuneyard install-llama-cpp`"

# conda checks each package against its channel's checksum. This one is our own, for the code that a rank imports.
_CONVERTER_SHA256 = "49ec18310f2664ffd1ed0f3de8f1e4d9f1d574e70b75eb2d64f2ede93e114b66"
_INSTALLED = f"installed-{BUILD}"


class InstallError(Exception):
    pass


def default_folder() -> Path:
    return Path(sys.prefix, NAME)


def is_installed(folder: Path) -> bool:
    try:
        return all((folder / name).is_file() for name in (_INSTALLED, CONVERTER, QUANTIZER, SERVER))
    except OSError:
        return False


def install(folder: Path) -> None:
    if is_installed(folder):
        return
    if (conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)) is None:
        raise InstallError(f"{NAME} comes from conda-forge. Install micromamba or conda, then try again.")
    # Creating an environment deletes the one that is there, which may be the user's own.
    claim = folder.with_name(f".{folder.name}.tuneyard")
    if folder.exists() and any(folder.iterdir()) and not claim.exists():
        raise InstallError(f"{folder} holds other files. Set TUNEYARD_LLAMA_CPP to a new folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    claim.touch()
    if folder.exists():
        shutil.rmtree(folder)
    channel = ["--override-channels", "--channel", "conda-forge"]
    create = [conda, "create", "--yes", "--quiet", "--prefix", str(folder), *channel, f"{NAME}={BUILD}=cpu*"]
    if subprocess.run(create, check=False).returncode:
        raise InstallError(f"{Path(conda).name} could not install {NAME} {BUILD}. Check that it reaches conda-forge.")
    converter = folder / CONVERTER
    if not converter.is_file() or hashlib.sha256(converter.read_bytes()).hexdigest() != _CONVERTER_SHA256:
        raise InstallError(f"{converter} is not that of build {BUILD}, by its checksum. Check conda's mirror.")
    if (tried := subprocess.run([folder / SERVER, "--version"], capture_output=True, check=False)).returncode:
        said = tried.stderr.decode(errors="replace").strip()[-300:]
        raise InstallError(f"{NAME} does not run on this machine (status {tried.returncode}). {said}")
    (folder / _INSTALLED).touch()


if __name__ == "__main__":
    try:
        install(Path(sys.argv[1]).absolute())
    except InstallError as error:
        sys.exit(str(error))
