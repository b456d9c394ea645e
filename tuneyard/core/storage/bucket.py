"""Blobs as the objects below a prefix of an S3 bucket."""

import io
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..spec.s3_urls import S3Url
from .blobs import Blobs, OpenFile, Readable, plain, side_by_side
from .ranged import open_ranged
from .s3_client import (
    PART_BYTES,
    S3Error,
    S3MissingError,
    S3RefusedError,
    S3UnreachableError,
    client,
    missing,
    s3_errors,
    transfer_config,
)

T = TypeVar("T")

_MOST_PER_REQUEST = 1000
_PROBE = "probe"

# Called as bytes move. It ends the transfer by raising.
OnProgress = Callable[[int], None]


class Piece(NamedTuple):
    """One object: a file, or a part of one."""

    name: str
    bytes: int
    etag: str = ""


@dataclass(frozen=True)
class BucketBlobs(Blobs):
    url: S3Url
    _probed: set[str] = field(default_factory=set, compare=False, repr=False)

    def below(self, name: str) -> "BucketBlobs":
        return BucketBlobs(self.url / plain(name))

    def _at(self, name: str) -> dict[str, Any]:
        return {"Bucket": self.url.bucket, "Key": self.url.prefix + name}

    def _fetch(self, name: str, request: Callable[[], T]) -> T:
        """Unless one may list the whole bucket, a missing key can answer 403. A listing of that key tells.

        It also names a fault of the credentials, which the answer to a HEAD has no body for.
        """
        url = self.url / name
        with suppress(S3RefusedError), s3_errors(url):
            return request()
        with suppress(S3RefusedError), s3_errors(url):
            first = client().list_objects_v2(Bucket=url.bucket, Prefix=url.key, MaxKeys=1)
            keys = [each["Key"] for each in first.get("Contents", ())]
            if url.key not in keys and (keys or not first.get("IsTruncated")):
                raise missing(url)
        # It is forbidden, or was written just now.
        with s3_errors(url):
            return request()

    def find(self, name: str) -> Piece | None:
        with suppress(S3MissingError):
            found = self._fetch(name, lambda: client().head_object(**self._at(name)))
            return Piece(name, found["ContentLength"], found.get("ETag", ""))
        return None

    def read(self, name: str) -> bytes | None:
        with suppress(S3MissingError):
            return self._get(plain(name))
        return None

    def _get(self, name: str, **options: Any) -> bytes:
        return self._fetch(name, lambda: client().get_object(**self._at(name), **options)["Body"].read())

    def read_range(self, pieces: Sequence[Piece], start: int, end: int) -> bytes:
        """From the file that the pieces make up. It stops short at the end of a piece."""
        for piece in pieces:
            if start < piece.bytes:
                unchanged = {"IfMatch": piece.etag} if piece.etag else {}
                return self._get(piece.name, Range=f"bytes={start}-{min(end, piece.bytes) - 1}", **unchanged)
            start, end = start - piece.bytes, end - piece.bytes
        return b""

    def open(self, name: str) -> OpenFile | None:
        piece = self.find(plain(name))
        return None if piece is None else OpenFile(self.open_pieces([piece]), piece.etag.strip('"'))

    def open_pieces(self, pieces: Sequence[Piece]) -> io.BufferedReader:
        return open_ranged(sum(piece.bytes for piece in pieces), lambda *span: self.read_range(pieces, *span))

    def download(self, pieces: Sequence[Piece], path: Path, on_progress: OnProgress) -> None:
        on_progress(0)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            if len(pieces) != 1 or pieces[0].bytes <= PART_BYTES:
                shutil.copyfileobj(self.open_pieces(pieces), file)
                return
            name = pieces[0].name
            options = {**self._at(name), "Fileobj": file, "Callback": on_progress, "Config": transfer_config()}
            self._fetch(name, lambda: client().download_fileobj(**options))

    def write(self, name: str, content: bytes | str) -> None:
        with s3_errors(self.url / name):
            client().put_object(**self._at(plain(name)), Body=content.encode() if isinstance(content, str) else content)

    def write_stream(self, name: str, content: Readable, on_progress: OnProgress | None = None) -> None:
        stream: Any = content
        with s3_errors(self.url / name):
            client().upload_fileobj(stream, **self._at(plain(name)), Callback=on_progress, Config=transfer_config())

    def upload(self, name: str, path: Path, on_progress: OnProgress) -> Piece:
        on_progress(0)
        with path.open("rb") as file:
            if (size := os.fstat(file.fileno()).st_size) <= PART_BYTES:
                self.write(name, file.read(size))
            else:
                self.write_stream(name, file, on_progress)
        return Piece(name, size)

    def _pages(self, start: str = "", **options: Any) -> Iterator[Any]:
        with s3_errors(self.url):
            paginator = client().get_paginator("list_objects_v2")
            yield from paginator.paginate(Bucket=self.url.bucket, Prefix=self.url.prefix + start, **options)

    def names(self, start: str = "") -> list[str]:
        keys = []
        for page in self._pages(start, Delimiter="/"):
            keys += [each["Key"] for each in page.get("Contents", ())]
            keys += [each["Prefix"] for each in page.get("CommonPrefixes", ())]
        names = {key.removeprefix(self.url.prefix).removesuffix("/") for key in keys}
        return sorted(name for name in names if name and not name.startswith("."))

    def walk(self) -> Iterator[Piece]:
        """All objects, at any depth, but for the empty ones by which some tools mark folders."""
        for page in self._pages():
            for each in page.get("Contents", ()):
                if not each["Key"].endswith("/"):
                    yield Piece(each["Key"].removeprefix(self.url.prefix), each["Size"], each.get("ETag", ""))

    def delete(self, *names: str) -> None:
        if len(names) == 1:
            self._delete_one(names[0])
            return
        for start in range(0, len(names), _MOST_PER_REQUEST):
            side_by_side(self._delete_one, self._delete_batch(names[start : start + _MOST_PER_REQUEST]))

    def _delete_batch(self, names: Sequence[str]) -> Sequence[str]:
        """Returns those that are left. Not every server has this call, and each refuses it in its own words."""
        batch: Any = [{"Key": self.url.prefix + name} for name in names]
        try:
            with s3_errors(self.url):
                answer = client().delete_objects(Bucket=self.url.bucket, Delete={"Objects": batch, "Quiet": True})
        except S3UnreachableError:
            raise
        except S3Error:
            return names
        # The request succeeds even if no key could be deleted.
        return names if any(failure.get("Code") != "NoSuchKey" for failure in answer.get("Errors", ())) else ()

    def _delete_one(self, name: str) -> None:
        with suppress(S3MissingError), s3_errors(self.url / name):
            client().delete_object(**self._at(name))

    def clear(self) -> None:
        self.delete(*(piece.name for piece in self.walk()))
        self.abort_uploads(self.unfinished_uploads())

    def unfinished_uploads(self) -> list[tuple[str, str]]:
        """Their parts take up space, yet no listing shows them. The right to ask for them is optional."""
        try:
            with s3_errors(self.url):
                paginator = client().get_paginator("list_multipart_uploads")
                pages = paginator.paginate(Bucket=self.url.bucket, Prefix=self.url.prefix)
                return [(each["Key"], each["UploadId"]) for page in pages for each in page.get("Uploads", ())]
        except S3UnreachableError:
            raise
        except S3Error:
            return []

    def abort_uploads(self, uploads: list[tuple[str, str]]) -> None:
        for key, upload_id in uploads:
            with suppress(S3Error), s3_errors(self.url):
                client().abort_multipart_upload(Bucket=self.url.bucket, Key=key, UploadId=upload_id)

    def require_writable(self) -> None:
        """It writes once, and from then on only asks: a bucket with versions would keep each write."""
        if not self._probed or self.find(_PROBE) is None:
            self.write(_PROBE, b"")
            self._probed.add(_PROBE)
