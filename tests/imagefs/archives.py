"""Tars written entry by entry, and layers built from them in this process."""

import io
import tarfile

from dsec_imagefs import builder, chunks, contents
from dsec_imagefs.builder.__main__ import build
from dsec_imagefs.index import Index, Location, Row


def entry(name, data=b"", xattrs=None, **fields):
    member = tarfile.TarInfo(name)
    member.size, member.mtime = len(data), 1_700_000_000
    member.pax_headers = {
        f"SCHILY.xattr.{key}": value.decode("utf-8", "surrogateescape") for key, value in (xattrs or {}).items()
    }
    for field, value in fields.items():
        setattr(member, field, value)
    return member, data


def directory(name, mode=0o755, **fields):
    return entry(name, type=tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=target)


def hardlink(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=target)


def tar(*entries):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for member, data in entries:
            archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


class Built:
    def __init__(self, archive, **job):
        out = io.BytesIO()
        self.report = build(builder.Job(**{"max_size": 2**30, **job}), io.BytesIO(archive), out, threads=1)
        out.seek(0)
        found = {builder.DATA: [], builder.METADATA: []}
        while head := out.read(builder.RECORD.size):
            kind, chunk_id, size, length = builder.RECORD.unpack(head)
            found[kind].append(chunks.Chunk(chunk_id, size, out.read(length)))
        self.data, (superblock, *rest) = found.values()
        rows = [Row(chunk.id, chunk.size, Location("blob", 0, 0, 0)) for chunk in self.data]
        self.index = Index.of(rows, [superblock, *rest])
        image = b"".join(chunks.unpack(chunk.id, chunk.frame) for chunk in [superblock, *self.data, *rest])
        self.image = image.ljust(self.index.size, b"\0")
        self.metadata = contents.metadata(self.index)
        self.inodes = {path.decode("utf-8", "surrogateescape"): inode for path, _, inode in self.metadata.walk()}

    def read(self, path):
        inode = self.inodes[path]
        return self.image[inode.address * 4096 :][: inode.size]
