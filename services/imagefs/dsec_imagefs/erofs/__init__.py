"""The part of EROFS that layers use: uncompressed, with 4 KiB blocks and 64-byte inodes.

    block 0      the superblock
    data         each regular file, whole blocks in one run, in the order of the tar
    metadata     inodes, with xattrs, link targets and small directories inline; then the large directories

Files are never inline, so a VM can map them with DAX. Metadata comes last, so a layer is written in one pass.
"""

import stat
import struct
from dataclasses import dataclass, field

BLOCK = 4096
SLOT = 32
"""An inode's number is its distance from the start of the metadata, in slots."""

MAGIC = 0xE0F5E1E2
SUPER_OFFSET = 1024
SUPER = struct.Struct("<I8xBxHQ12xII")
"""Magic, log2 of the block size, the root's number, inodes, blocks, the first block of the metadata."""
INODE = struct.Struct("<HHH2xQIIIIqII16x")
"""Format, xattr size, mode, size, first block or device, serial, uid, gid, mtime, its nanoseconds, links."""
DIRENT = struct.Struct("<QHBx")
"""Inode number, where in the block the name starts, file type."""
XATTR = struct.Struct("<BBH")
"""Length of the name, number of its prefix, length of the value."""
XATTR_HEADER = 12

PLAIN, INLINE = 0b001, 0b101
"""Inode formats: where the content lies."""

FILE_TYPES = {
    stat.S_IFREG: 1,
    stat.S_IFDIR: 2,
    stat.S_IFCHR: 3,
    stat.S_IFBLK: 4,
    stat.S_IFIFO: 5,
    stat.S_IFLNK: 7,
}
XATTR_PREFIXES = {
    1: b"user.",
    2: b"system.posix_acl_access",
    3: b"system.posix_acl_default",
    4: b"trusted.",
    6: b"security.",
}

OVERLAY_XATTRS = (b"trusted.overlay.", b"user.overlay.")
OPAQUE = b"trusted.overlay.opaque"

IMPLIED = 1
"""The mtime, in nanoseconds, of a directory that is in a layer only as the parent of something else."""


@dataclass(slots=True, eq=False)
class Inode:
    """A file of any type. Hard links are one `Inode` under several names."""

    mode: int
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    size: int = 0
    address: int = 0
    """A regular file's first block, or a device's number in the kernel's 32-bit form."""
    target: bytes = b""
    xattrs: dict[bytes, bytes] = field(default_factory=dict)
    children: dict[bytes, "Inode"] = field(default_factory=dict)
    links: int = 0

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_whiteout(self) -> bool:
        return stat.S_ISCHR(self.mode) and self.address == 0

    @property
    def is_opaque(self) -> bool:
        return OPAQUE in self.xattrs

    @property
    def is_implied(self) -> bool:
        return self.is_dir and self.mtime_ns == IMPLIED

    @property
    def own_xattrs(self) -> dict[bytes, bytes]:
        """Without those that speak to overlayfs."""
        return {name: value for name, value in self.xattrs.items() if not name.startswith(OVERLAY_XATTRS)}


def implied_directory() -> Inode:
    return Inode(stat.S_IFDIR | 0o755, mtime_ns=IMPLIED)


def round_up(size: int, unit: int = BLOCK) -> int:
    return size + -size % unit
