"""Cubins on disk. A file holds a SHA-256 digest and then the cubin; one that fails the check is compiled again."""

import contextlib
import hashlib
import uuid
from pathlib import Path

from undivided.jit import compiler, directory
from undivided.jit.source import Source

_DIGEST_BYTES = hashlib.sha256().digest_size
_LONGEST_NAME = 100  # Windows allows 260 characters for a whole path


def cubin(source: Source) -> bytes:
    with contextlib.suppress(OSError):
        stored = _path(source).read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    built, _ = compiler.build(source)
    with contextlib.suppress(OSError):
        store(source, built)
    return built


def store(source: Source, built: bytes) -> None:
    """By a rename, so that ranks that compile at the same time never see each other's half-written files."""
    path = _path(source)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(hashlib.sha256(built).digest() + built)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _path(source: Source) -> Path:
    key = hashlib.sha256(repr((source, compiler.version())).encode())
    return directory() / f"{source.name[:_LONGEST_NAME]}-{key.hexdigest()[:24]}.cubin"
