"""The tree of inodes that a tar's entries describe, with OCI whiteouts in the form that overlayfs reads."""

import stat
import tarfile
from collections.abc import Callable
from decimal import Decimal

from dsec_imagefs import erofs
from dsec_imagefs.builder import Job, Refused
from dsec_imagefs.builder.archive import too_large
from dsec_imagefs.erofs import Inode
from dsec_schemas.owners import MAX_ID, inside_id

MAX_ENTRIES = 2_000_000
MAX_METADATA = 256 * 2**20
"""Bytes of names, link targets and xattrs. Every node that mounts a layer holds them in memory."""
_MAX_PATH, _MAX_NAME, _MAX_XATTRS, _MAX_LINK_DEPTH = 4095, 255, 65535, 40
_MAX_DEPTH = 4096

WHITEOUT, OPAQUE_MARKER, PAX_XATTR = b".wh.", b".wh..wh..opq", "SCHILY.xattr."
_HOLDS_WHITEOUTS = b"trusted.overlay.origin"
"""Without this, overlayfs lists the whiteouts of a directory that no other layer has."""

KINDS = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _parts(path: str) -> list[bytes]:
    raw = _bytes(path)
    parts = [part for part in raw.split(b"/") if part not in (b"", b".")]
    if b".." in parts:
        raise Refused(f"the path {path[:200]!r} holds '..'")
    if len(raw) > _MAX_PATH or b"\0" in raw:
        raise Refused(f"the path {path[:200]!r} is longer than {_MAX_PATH} bytes, or holds a NUL")
    return parts


class Tree:
    def __init__(self, job: Job) -> None:
        self.root = erofs.implied_directory()
        self._job = job
        self._entries = self._size = self._metadata = 0
        self._remapped: set[int] = set()
        self._at = _parts(job.at)
        self._last: tuple[list[bytes], Inode] | None = None
        top = self._directory(self._at)
        if job.owner and self._at:
            top.uid, top.gid = map(self._id, job.owner)
            top.mtime_ns = 0

    def add(self, member: tarfile.TarInfo, store: Callable[[tarfile.TarInfo], int]) -> None:
        """`store` takes a regular file's content and returns its first block. A later entry wins."""
        self._count()
        if not (parts := _parts(member.name)):
            if member.isdir() and not self._at:  # `at` is the lower layers' directory, not the tar's
                self._restate(self.root, self._inode(member))
            return
        *above, name = self._at + parts
        if self._last is None or self._last[0] != above:
            self._last = above, self._directory(above)
        parent = self._last[1]
        if self._job.whiteouts and name.startswith(WHITEOUT):
            self._white_out(parent, name)
            return
        inode = self._linked(member) if member.islnk() else self._inode(member)
        if member.isreg():
            self._size += erofs.round_up(member.size)
            if self._size > self._job.max_size:
                raise too_large(self._job)
            inode.size, inode.address = member.size, store(member)
        old = parent.children.get(name)
        if old and old.is_dir and inode.is_dir:
            self._restate(old, inode)
            return
        if old:
            self._last = None
        self._put(parent, name, inode)

    def notes(self) -> tuple[str, ...]:
        if not self._remapped:
            return ()
        moves = ", ".join(f"{old} is now {inside_id(old)}" for old in sorted(self._remapped)[:8])
        return (f"a sandbox has owner ids up to {MAX_ID:,}, so {len(self._remapped)} were remapped: {moves}",)

    def _count(self) -> None:
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise Refused(f"it has more than {MAX_ENTRIES:,} entries")

    def _weigh(self, *texts: bytes) -> None:
        self._metadata += sum(map(len, texts))
        if self._metadata > MAX_METADATA:
            raise Refused(f"its names, link targets and xattrs take more than {MAX_METADATA >> 20} MiB")

    def _put(self, parent: Inode, name: bytes, inode: Inode) -> None:
        if len(name) > _MAX_NAME:
            raise Refused(f"the name {name[:60]!r}... is longer than {_MAX_NAME} bytes")
        self._weigh(name)
        if inode.is_dir and name in parent.children and parent.children[name].is_whiteout:
            inode.xattrs[erofs.OPAQUE] = b"y"
        if inode.is_whiteout:
            parent.xattrs[_HOLDS_WHITEOUTS] = b""
        parent.children[name] = inode

    def _white_out(self, parent: Inode, marker: bytes) -> None:
        """A whiteout hides what lower layers have, never what this one has."""
        name = marker.removeprefix(WHITEOUT)
        if marker == OPAQUE_MARKER:
            parent.xattrs[erofs.OPAQUE] = b"y"
        elif name in (b"", b".", b".."):
            raise Refused(f"the whiteout {marker!r} names no file")
        elif name not in parent.children:
            self._put(parent, name, Inode(stat.S_IFCHR))
        elif parent.children[name].is_dir:
            parent.children[name].xattrs[erofs.OPAQUE] = b"y"

    def _directory(self, parts: list[bytes]) -> Inode:
        """Walk down, making what is missing. Links are followed as if this layer were the whole root."""
        trail, pending, followed = [self.root], parts[::-1], 0
        while pending:
            name = pending.pop()
            if name in (b"", b".", b".."):
                if name == b".." and len(trail) > 1:
                    trail.pop()
                continue
            child = trail[-1].children.get(name)
            if child is None or child.is_whiteout:
                self._count()
                self._put(trail[-1], name, child := erofs.implied_directory())
            if child.is_dir:
                trail.append(child)
                if len(trail) > _MAX_DEPTH:
                    raise Refused(f"its links lead more than {_MAX_DEPTH:,} directories deep")
            elif child.target and followed < _MAX_LINK_DEPTH:
                followed += 1
                pending += child.target.split(b"/")[::-1]
                if child.target.startswith(b"/"):
                    del trail[1:]
            else:
                raise Refused(f"it has entries under {b'/'.join(parts)[:200]!r}, which is not a directory")
        return trail[-1]

    def _linked(self, member: tarfile.TarInfo) -> Inode:
        *above, name = self._at + _parts(member.linkname) or [b""]
        inode = self._directory(above).children.get(name)
        if inode is None or inode.is_dir or inode.is_whiteout:
            raise Refused(f"{member.name!r} is a hard link to {member.linkname!r}, which is no earlier file")
        return inode

    def _inode(self, member: tarfile.TarInfo) -> Inode:
        kind = stat.S_IFREG if member.isreg() else KINDS.get(member.type)
        if kind is None:
            raise Refused(f"{member.name[:200]!r} has the unknown type {member.type!r}")
        uid, gid = self._job.owner or (member.uid, member.gid)
        inode = Inode(kind | member.mode & 0o7777, self._id(uid), self._id(gid), _mtime_ns(member))
        if member.pax_headers:
            inode.xattrs = _xattrs(member)
            self._weigh(*inode.xattrs, *inode.xattrs.values())
        if kind == stat.S_IFLNK:
            inode.mode, inode.target = kind | 0o777, _bytes(member.linkname)
            if not 0 < len(inode.target) <= _MAX_PATH or b"\0" in inode.target:
                raise Refused(f"the link {member.name[:200]!r} has an empty, overlong or malformed target")
            self._weigh(inode.target)
        elif kind in (stat.S_IFCHR, stat.S_IFBLK):
            major, minor = member.devmajor, member.devminor
            inode.address = minor & 0xFF | major << 8 | (minor & ~0xFF) << 12
        return inode

    def _restate(self, directory: Inode, new: Inode) -> None:
        """Give a directory new attributes. It keeps what it holds."""
        marks = {name: directory.xattrs[name] for name in directory.xattrs.keys() - directory.own_xattrs}
        directory.mode, directory.uid, directory.gid = new.mode, new.uid, new.gid
        directory.mtime_ns, directory.xattrs = new.mtime_ns, new.xattrs | marks

    def _id(self, owner: int) -> int:
        if not 0 <= owner <= MAX_ID:
            self._remapped.add(owner)
        return inside_id(owner)


def _mtime_ns(member: tarfile.TarInfo) -> int:
    seconds = member.mtime
    if isinstance(seconds, int) or not seconds:
        return int(seconds) * 10**9
    exact = int(Decimal(member.pax_headers.get("mtime", seconds)) * 10**9)  # a float is too coarse
    return 0 if exact == erofs.IMPLIED else exact


def _xattrs(member: tarfile.TarInfo) -> dict[bytes, bytes]:
    """Those that Linux knows, but none that would steer overlayfs."""
    found = {}
    for key, value in member.pax_headers.items():
        name = _bytes(key.removeprefix(PAX_XATTR))
        if not key.startswith(PAX_XATTR) or name.startswith(erofs.OVERLAY_XATTRS) or b"\0" in name:
            continue
        for prefix in erofs.XATTR_PREFIXES.values():
            if name.startswith(prefix) and prefix.endswith(b".") == (name != prefix):
                found[name] = _bytes(value)
    size = sum(len(name) + len(value) for name, value in found.items())
    if size > _MAX_XATTRS or any(len(name) > _MAX_NAME for name in found):
        raise Refused(f"{member.name[:200]!r} has over 64 KiB of xattrs, or one with an overlong name")
    return found
