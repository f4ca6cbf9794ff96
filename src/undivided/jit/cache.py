"""Cubins on disk. A file holds a SHA-256 digest and then the cubin; one that fails the check is compiled again."""

import contextlib
import hashlib
import uuid
from pathlib import Path

from undivided.jit import compiler, directory
from undivided.jit.source import Source

_DIGEST_BYTES = hashlib.sha256().digest_size


def cubin(source: Source) -> bytes:
    key = hashlib.sha256(repr((source, compiler.version())).encode())
    path = directory() / f"{source.name}-{key.hexdigest()[:24]}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    built, _ = compiler.build(source)
    with contextlib.suppress(OSError):
        _publish(path, hashlib.sha256(built).digest() + built)
    return built


def _publish(path: Path, contents: bytes) -> None:
    """By a rename, so that ranks that compile at the same time never see each other's half-written files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(contents)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
