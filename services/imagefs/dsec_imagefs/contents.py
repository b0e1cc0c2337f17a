"""Reading a layer's files from its index and chunks, with no mount."""

import functools
import stat
import tarfile
from collections.abc import AsyncIterator, Iterator
from decimal import Decimal

from dsec_imagefs import cache, chunks
from dsec_imagefs.builder.tree import KINDS, OPAQUE_MARKER, PAX_XATTR, WHITEOUT
from dsec_imagefs.erofs import BLOCK, Inode
from dsec_imagefs.erofs.read import Metadata
from dsec_imagefs.fetcher import Fetcher
from dsec_imagefs.index import Index
from dsec_imagefs.readahead import Streams
from dsec_schemas.errors import InfrastructureError

_TYPES = {kind: letter for letter, kind in KINDS.items()}


def metadata(index: Index) -> Metadata:
    chunk = functools.lru_cache(8)(index.metadata_chunk)

    def read(offset: int, size: int) -> bytes:
        numbers = index.covering(offset, size)
        return index.cut([chunk(number) for number in numbers], offset, size)

    return Metadata(read)


async def as_tar(fetcher: Fetcher, digest: str) -> AsyncIterator[bytes]:
    """The layer as an uncompressed OCI tar, whiteouts included, in small pieces. Always the same bytes."""
    index = await fetcher.index(digest)
    streams = Streams(fetcher.cache.limit)
    last = -1, b""
    for member, address in members(metadata(index)):
        yield member.tobuf(tarfile.PAX_FORMAT, "utf-8")
        start = address * BLOCK
        for number in index.covering(start, member.size) if member.size else ():
            if number != last[0]:
                last = number, await _chunk(fetcher, index, number, streams)
            offset = index.start(number)
            yield last[1][max(0, start - offset) : start + member.size - offset]
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


async def _chunk(fetcher: Fetcher, index: Index, number: int, streams: Streams) -> bytes:
    chunk_id = index.id(number)
    name = cache.chunk_name(chunk_id)
    for _ in range(2):
        ahead = streams.advance(index, number, missed=not fetcher.cache.has(name))
        try:
            return chunks.unpack(chunk_id, await fetcher.frame(index, number, ahead))
        except chunks.Corrupt:
            cache.remove(fetcher.cache.root, name)
    raise InfrastructureError(f"a chunk of layer {index.digest[:12]} is corrupt")


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")


def members(layer: Metadata) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Each entry, and the block where its content starts."""
    first_names: dict[int, str] = {}
    for path, number, inode in layer.walk():
        if inode.is_whiteout:
            parent, slash, name = path.rpartition(b"/")
            yield tarfile.TarInfo(_text(parent + slash + WHITEOUT + name)), 0
            continue
        if not inode.is_implied:
            member = _member(_text(path) or ".", inode)
            if not inode.is_dir and inode.links > 1 and first_names.setdefault(number, member.name) != member.name:
                member.type, member.linkname, member.size = tarfile.LNKTYPE, first_names[number], 0
            yield member, inode.address
        if inode.is_opaque:
            yield tarfile.TarInfo(_text((path + b"/" + OPAQUE_MARKER).lstrip(b"/"))), 0


def _member(name: str, inode: Inode) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type = _TYPES.get(stat.S_IFMT(inode.mode), tarfile.REGTYPE)
    member.mode, member.uid, member.gid = stat.S_IMODE(inode.mode), inode.uid, inode.gid
    member.mtime, nanoseconds = divmod(inode.mtime_ns, 10**9)
    member.linkname = _text(inode.target)
    headers = {PAX_XATTR + _text(key): _text(value) for key, value in inode.own_xattrs.items()}
    if nanoseconds:
        headers["mtime"] = f"{Decimal(inode.mtime_ns).scaleb(-9):f}"
    member.pax_headers = headers
    if member.isreg():
        member.size = inode.size
    elif member.ischr() or member.isblk():
        member.devmajor = inode.address >> 8 & 0xFFF
        member.devminor = inode.address & 0xFF | inode.address >> 12 & 0xFFF00
    return member
