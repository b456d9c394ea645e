"""Content hashes of files, for cache keys and for noticing that an input has changed."""

import hashlib
from pathlib import Path

import xxhash

from tuneyard.core.files import write_atomically


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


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
