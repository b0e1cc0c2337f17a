"""Changes as an OCI layer tar."""

import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from typing import BinaryIO

from dsec_nodeagent.changes import Refused
from dsec_nodeagent.changes.compare import OPEN, Change, xattrs

_TYPES = {stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE, stat.S_IFIFO: tarfile.FIFOTYPE}


def pack(changes: Iterator[Change], output: BinaryIO) -> None:
    links: dict[tuple[int, int], str] = {}
    for change in changes:
        if change.name.startswith(".wh."):
            raise Refused(f"a layer cannot hold {change.path!r}: a name that starts with .wh. marks a deletion")
        member, info = tarfile.TarInfo(change.path[1:]), change.info
        if info is None:
            member.name = f"{member.name.removesuffix(change.name)}.wh.{change.name}"
        elif (kind := stat.S_IFMT(info.st_mode)) in _TYPES or kind == stat.S_IFREG:
            member.mode, member.uid, member.gid = stat.S_IMODE(info.st_mode), info.st_uid, info.st_gid
            member.mtime = info.st_mtime_ns // 10**9
            member.pax_headers = {
                f"SCHILY.xattr.{key}": os.fsdecode(value) for key, value in xattrs(change.parent, change.name).items()
            } | ({"mtime": f"{member.mtime}.{info.st_mtime_ns % 10**9:09}"} if member.mtime > 0 else {})
            if kind != stat.S_IFREG:
                member.type = _TYPES[kind]
                member.linkname = os.readlink(change.name, dir_fd=change.parent) if member.issym() else ""
            elif (
                info.st_nlink > 1
                and (first := links.setdefault((info.st_dev, info.st_ino), member.name)) != member.name
            ):
                member.type, member.linkname = tarfile.LNKTYPE, first
            else:
                member.size = info.st_size
        else:
            continue
        output.write(member.tobuf())
        if member.size:
            with open(os.open(change.name, OPEN, dir_fd=change.parent), "rb", buffering=0) as file:
                shutil.copyfileobj(file, output, 1 << 20)
            output.write(bytes(-member.size % tarfile.BLOCKSIZE))
    output.write(bytes(2 * tarfile.BLOCKSIZE))
