"""Cubins on disk. A file holds a SHA-256 digest and then its content; one that fails the check is compiled again."""

import contextlib
import hashlib
import uuid
from pathlib import Path

from undivided.jit import compiler, directory
from undivided.jit.source import Source

_DIGEST_BYTES = hashlib.sha256().digest_size
_LONGEST_NAME = 100  # Windows allows 260 characters for a whole path


def cubin(source: Source) -> bytes:
    if (built := _read(_path(source))) is None:
        built, _ = compiler.build(source)
        with contextlib.suppress(OSError):
            store(source, built)
    return built


def cubin_and_log(source: Source) -> tuple[bytes, str]:
    """The log has the assembler's account of registers and spills."""
    built, log = _read(path := _path(source)), _read(path.with_suffix(".log"))
    if built is not None and log is not None:
        return built, log.decode()
    built, text = compiler.build_verbosely(source)
    with contextlib.suppress(OSError):
        _write(path, built)
        _write(path.with_suffix(".log"), text.encode())
    return built, text


def store(source: Source, built: bytes) -> None:
    _write(_path(source), built)


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    return None


def _write(path: Path, content: bytes) -> None:
    """By a rename, so that ranks that compile at the same time never see each other's half-written files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _path(source: Source) -> Path:
    key = hashlib.sha256(repr((source, compiler.version())).encode())
    return directory() / f"{source.name[:_LONGEST_NAME]}-{key.hexdigest()[:24]}.cubin"
