"""What goes wrong when layers that were made apart are stacked, found from their metadata alone.

overlayfs shows a directory as the highest layer has it. A layer added at /tmp/x has a /tmp too, only as a
parent, and would take away its mode 1777: a small generated layer on top gives that back. And a directory
hides a link below it, so a real /bin would hide all that the base reaches through /bin: that is refused.
"""

import functools
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dsec_imagefs.erofs import Inode, implied_directory
from dsec_imagefs.erofs.read import Metadata
from dsec_schemas.errors import InvalidRequest


class Outline:
    """One layer's directories, with the latest look-ups remembered."""

    def __init__(self, layer: Metadata) -> None:
        self.root = layer.root
        self.entries = functools.lru_cache(256)(layer.entries)
        self.inode = functools.lru_cache(256)(layer.inode)


class Placed(NamedTuple):
    """A layer in a stack."""

    outline: Outline
    part: int
    """Layers of one part, such as the base image, were made for each other."""
    reference: str


_Found = tuple[Placed, int]
"""A layer and an inode's number in it."""


@dataclass(slots=True)
class _Directory:
    path: str
    name: bytes
    parent: "_Directory | None"
    merged: list[_Found]
    """Highest first."""
    repaired: Inode | None = None


def repair(stack: Sequence[Placed]) -> Inode | None:
    """The tree of the layer to put on top of `stack`, which is lowest first, if it needs one."""
    root = _Directory("", b"", None, [(layer, layer.outline.root) for layer in reversed(stack)])
    pending = [root]
    while pending:
        directory = pending.pop()
        for name in _shared_names(directory.merged):
            path = f"{directory.path}/{name.decode(errors='replace')}"
            merged = _merge(path, name, directory.merged)
            if len({layer.part for layer, _ in merged}) > 1:
                pending.append(child := _Directory(path, name, directory, merged))
                if _attributes(_meant(merged)) != _attributes(merged[0][0].outline.inode(merged[0][1])):
                    _restore(child)
    return root.repaired


def _shared_names(merged: list[_Found]) -> set[bytes]:
    """The names that two parts both have."""
    parts: dict[int, set[bytes]] = {}
    for layer, number in merged:
        parts.setdefault(layer.part, set()).update(layer.outline.entries(number))
    seen: set[bytes] = set()
    shared: set[bytes] = set()
    for names in parts.values():
        shared |= seen & names
        seen |= names
    return shared


def _merge(path: str, name: bytes, parents: list[_Found]) -> list[_Found]:
    """The directories that overlayfs merges at `path`."""
    found = [(layer, entry) for layer, number in parents if (entry := layer.outline.entries(number).get(name))]
    merged: list[_Found] = []
    for position, (layer, entry) in enumerate(found):
        if entry.kind == stat.S_IFLNK and merged and merged[-1][0].part != layer.part:
            raise _clash(path, merged[-1][0], layer, entry.number)
        if entry.kind == stat.S_IFLNK and not merged and path.count("/") == 1:
            for lower, below in found[position + 1 : position + 2]:
                if lower.part != layer.part and below.kind == stat.S_IFDIR and lower.outline.entries(below.number):
                    raise _clash(path, lower, layer, entry.number)
        if entry.kind != stat.S_IFDIR:
            break
        merged.append((layer, entry.number))
        if layer.outline.inode(entry.number).is_opaque:
            break
    return merged


def _clash(path: str, real: Placed, linked: Placed, link: int) -> InvalidRequest:
    target = linked.outline.inode(link).target.decode(errors="replace")
    return InvalidRequest(
        f"{real.reference} has a directory {path} where {linked.reference} has a link to {target}, and one "
        f"would hide the other's files; move the directory's files to where the link leads"
    )


def _meant(merged: list[_Found]) -> Inode:
    """The highest of these directories that is more than a parent."""
    inodes = [layer.outline.inode(number) for layer, number in merged]
    return next((inode for inode in inodes if not inode.is_implied), inodes[0])


def _attributes(inode: Inode) -> tuple[int, int, int, dict[bytes, bytes]]:
    return inode.mode, inode.uid, inode.gid, inode.own_xattrs


def _restore(directory: _Directory) -> None:
    """Put it and its parents in the repair. Times stay out, so that most stacks share one such layer."""
    child: _Directory | None = None
    current: _Directory | None = directory
    while current:
        if not current.repaired:
            mode, uid, gid, xattrs = _attributes(_meant(current.merged) if current.parent else implied_directory())
            current.repaired = Inode(mode, uid, gid, xattrs=xattrs)
        if child and child.repaired:
            current.repaired.children[child.name] = child.repaired
        child, current = current, current.parent
