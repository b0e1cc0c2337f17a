"""A tree of inodes, as an EROFS superblock and metadata."""

import stat
from dataclasses import dataclass

from dsec_imagefs import erofs
from dsec_imagefs.erofs import BLOCK, DIRENT, INODE, SLOT, Inode, round_up


@dataclass(slots=True)
class _Place:
    """Where an inode goes."""

    parent: Inode
    offset: int
    xattrs: bytes
    size: int
    inline: bool
    pages: list[list[bytes]]
    """A directory's names, block by block."""
    links: int


def serialize(root: Inode, first_block: int) -> tuple[bytes, bytearray]:
    """Block 0, and the metadata that belongs at `first_block`."""
    places, end = _lay_out(root)
    out = bytearray(round_up(end))
    for serial, (inode, place) in enumerate(places.items(), 1):
        content = _directory(inode, places) if inode.is_dir else inode.target
        address = inode.address
        if place.inline:
            address = 0
        elif content:
            address = first_block + len(out) // BLOCK
            out += content.ljust(round_up(len(content)), b"\0")
        record = INODE.pack(
            erofs.INLINE if place.inline else erofs.PLAIN,
            (len(place.xattrs) - erofs.XATTR_HEADER) // 4 + 1 if place.xattrs else 0,
            inode.mode,
            place.size,
            address,
            serial,
            inode.uid,
            inode.gid,
            *divmod(inode.mtime_ns, 10**9),
            place.links,
        )
        record += place.xattrs + (content if place.inline else b"")
        out[place.offset : place.offset + len(record)] = record
    blocks = first_block + len(out) // BLOCK
    head = erofs.SUPER.pack(erofs.MAGIC, 12, places[root].offset // SLOT, len(places), blocks, first_block)
    return (bytes(erofs.SUPER_OFFSET) + head).ljust(BLOCK, b"\0"), out


def _lay_out(root: Inode) -> tuple[dict[Inode, _Place], int]:
    """Place each directory's inodes side by side, so that a look-up's neighbours come with it."""
    places: dict[Inode, _Place] = {}
    end = INODE.size  # number 0 stays free: readdir takes it for a deleted entry

    def place(inode: Inode, parent: Inode) -> None:
        nonlocal end
        xattrs = _xattrs(inode.xattrs)
        pages, size = _paginate(inode) if inode.is_dir else ([], len(inode.target) or inode.size)
        length = INODE.size + len(xattrs)
        inline = not stat.S_ISREG(inode.mode) and 0 < size <= BLOCK - length
        length += size if inline else 0
        if end % BLOCK + length > BLOCK:  # inline content may not cross a block's end
            end = round_up(end)
        places[inode] = _Place(parent, end, xattrs, size, inline, pages, 2 if inode.is_dir else 1)
        end = round_up(end + length, SLOT)

    place(root, root)
    pending = [root]
    while pending:
        directory = pending.pop()
        below = []
        for _, child in sorted(directory.children.items()):
            if child in places:
                places[child].links += 1
                continue
            place(child, directory)
            if child.is_dir:
                places[directory].links += 1
                below.append(child)
        pending += reversed(below)
    return places, end


def _paginate(directory: Inode) -> tuple[list[list[bytes]], int]:
    """The kernel searches by bisection, so "." and ".." are sorted in with the rest."""
    pages: list[list[bytes]] = [[]]
    used = 0
    for name in sorted([b".", b"..", *directory.children]):
        if used + DIRENT.size + len(name) > BLOCK:
            pages.append([])
            used = 0
        pages[-1].append(name)
        used += DIRENT.size + len(name)
    return pages, (len(pages) - 1) * BLOCK + used


def _directory(directory: Inode, places: dict[Inode, _Place]) -> bytes:
    entries = {b".": directory, b"..": places[directory].parent, **directory.children}
    blocks = []
    for names in places[directory].pages:
        records = []
        position = DIRENT.size * len(names)
        for name in names:
            child = entries[name]
            kind = erofs.FILE_TYPES[stat.S_IFMT(child.mode)]
            records.append(DIRENT.pack(places[child].offset // SLOT, position, kind))
            position += len(name)
        blocks.append(b"".join(records + names))
    return b"".join([block.ljust(BLOCK, b"\0") for block in blocks[:-1]] + blocks[-1:])


def _xattrs(xattrs: dict[bytes, bytes]) -> bytes:
    if not xattrs:
        return b""
    out = bytes(erofs.XATTR_HEADER)
    for name, value in sorted(xattrs.items()):
        number, prefix = next(item for item in erofs.XATTR_PREFIXES.items() if name.startswith(item[1]))
        out += erofs.XATTR.pack(len(name) - len(prefix), number, len(value)) + name[len(prefix) :] + value
        out += bytes(-len(out) % 4)
    return out
