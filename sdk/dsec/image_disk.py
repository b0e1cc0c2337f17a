"""A qcow2 or raw disk on the caller's machine, as the tar of a layer."""

import tarfile
from collections.abc import Generator
from pathlib import Path

from dsec.image_pack import file_pieces
from dsec_schemas import disks

_BOOT_SIGNATURE = b"\x55\xaa"
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh")


def _head(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(disks.HEAD)


def is_disk(path: Path) -> bool:
    """A raw disk that a BIOS can boot ends its first sector with a signature, where a tar header has zeros."""
    head = _head(path) if path.is_file() else b""
    return head.startswith((disks.QCOW2_MAGIC, *disks.FOREIGN_MAGICS)) or (
        head[510:] == _BOOT_SIGNATURE and not head.startswith(_COMPRESSED)
    )


def disk_pieces(path: Path) -> Generator[bytes, None, None]:
    member = tarfile.TarInfo(disks.file_name(0))
    member.size = path.stat().st_size
    disks.examine(_head(path), member.size)
    yield member.tobuf()
    yield from file_pieces(path)
    yield bytes(-member.size % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)
