"""Content hashes of files, for cache keys and for noticing that an input has changed."""

import hashlib
from pathlib import Path

import xxhash

from tuneyard.core.files import write_atomically

_CHUNK = 1 << 20  # Still in the processor's cache when it is written.


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def sha256(path: Path) -> str:
    """Slower than `file_hash`, and what users can check."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_and_hash(path: Path, *contents: bytes | memoryview) -> str:
    """The `file_hash` of what it writes."""
    digest = xxhash.xxh3_128()
    with path.open("wb") as file:
        for content in contents:
            for start in range(0, len(content), _CHUNK):
                digest.update(chunk := content[start : start + _CHUNK])
                file.write(chunk)
    return digest.hexdigest()


def text_hash(*parts: str) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def remembered_file_hash(path: Path, cache: Path) -> str:
    """`file_hash`, read once per version of a large file: any write moves its change time, which cannot be set."""
    stat = path.stat()
    if stat.st_size < 64 << 20:
        return file_hash(path)
    version = (path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    memo = cache / "hashes" / text_hash(*map(str, version))
    if not memo.exists():
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(memo, file_hash(path))
    return memo.read_text()
