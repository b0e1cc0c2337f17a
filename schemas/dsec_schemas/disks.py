"""An image that is a VM's disk. Its layers hold only `DIRECTORY`: the disk, then each snapshot's qcow2 overlay."""

import struct
from typing import Literal, NamedTuple

from dsec_schemas.errors import InvalidRequest

DIRECTORY = ".dsec-disk-v1"
HEAD = 512
MAX_SIZE = 16 << 40

Format = Literal["raw", "qcow2"]

QCOW2_MAGIC = b"QFI\xfb"
_QCOW2 = struct.Struct(">4xIQ8xQI36xQ")
"""Version, where the backing file's name is, size, encryption, incompatible features."""
_QCOW2_TABLES = struct.Struct(">40xQQ")
_EXTERNAL_DATA = 4
FOREIGN_MAGICS = (b"KDMV", b"vhdxfile", b"conectix", b"<<< ")
"""VMDK, VHDX, VHD and VDI."""


class Disk(NamedTuple):
    format: Format
    size: int
    """As the guest sees it."""


def file_name(depth: int) -> str:
    return f"{DIRECTORY}/{depth:03}"


def examine(head: bytes, file_size: int) -> Disk:
    """From a file's first `HEAD` bytes. Refuses a disk that is not whole in itself."""
    if len(head) < HEAD:
        raise InvalidRequest("the disk is shorter than one sector")
    if head.startswith(FOREIGN_MAGICS):
        raise InvalidRequest("the disk is neither qcow2 nor raw; convert it with `qemu-img convert -O qcow2`")
    disk = Disk("raw", file_size + -file_size % HEAD)
    if head.startswith(QCOW2_MAGIC):
        version, backing, size, encryption, features = _QCOW2.unpack_from(head)
        faults = {
            f"is qcow version {version}": version not in (2, 3),
            "names a backing file": backing,
            "keeps its data in another file": version == 3 and features & _EXTERNAL_DATA,
            "is encrypted": encryption,
        }
        if fault := next((text for text, found in faults.items() if found), None):
            raise InvalidRequest(f"the disk {fault}; make a plain one with `qemu-img convert -O qcow2`")
        if max(_QCOW2_TABLES.unpack_from(head)) >= file_size:
            raise InvalidRequest("the disk is cut short: its tables lie past the end of the file")
        disk = Disk("qcow2", size)
    if not 0 < disk.size <= MAX_SIZE:
        raise InvalidRequest(f"the disk has {disk.size:,} bytes; a VM takes up to {MAX_SIZE >> 40} TiB")
    return disk
