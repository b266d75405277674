"""Compiled kernels on disk. A cache that cannot be read or written costs only time."""

import contextlib
import hashlib
import os
import pathlib
import uuid


def read(key: str) -> bytes | None:
    """Returns the cached code, or None. Each entry has a checksum, so a damaged one is missing."""
    try:
        entry = (_folder() / key).read_bytes()
    except OSError:
        return None
    checksum, code = entry[:32], entry[32:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    """Stores the code. It arrives by a rename, so other processes see all of it or none."""
    temporary = _folder() / f"{key}.{uuid.uuid4().hex}"
    with contextlib.suppress(OSError):
        temporary.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            temporary.write_bytes(_checksum(key, code) + code)
            temporary.replace(temporary.with_name(key))
        finally:
            temporary.unlink(missing_ok=True)


def _folder() -> pathlib.Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(os.environ.get("JAX_NORM_CACHE_DIR") or os.path.join(caches, "jax_norm"))


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
