"""The files behind a guest's disks. Each is nameless, so a crash leaves nothing. All of this blocks."""

import contextlib
import dataclasses
import errno
import os
import stat
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from dsec_common.settings import Settings
from dsec_nodeagent.vm import cache
from dsec_nodeagent.vm.hardware import DiskFile, Files
from dsec_schemas import disks, stored
from dsec_schemas.errors import InvalidRequest

MAX_DEPTH = 32


def owned(closing: contextlib.ExitStack, fd: int) -> int:
    closing.callback(os.close, fd)
    return fd


def writable(closing: contextlib.ExitStack, fd: int) -> int:
    """QEMU opens it again by its descriptor, as nobody. No one else can reach it."""
    os.fchmod(owned(closing, fd), 0o666)
    return fd


def scratch(closing: contextlib.ExitStack, directory: Path, size: int = 0) -> int:
    fd = writable(closing, os.open(directory, os.O_TMPFILE | os.O_RDWR))
    os.ftruncate(fd, size)
    return fd


def overlaid(closing: contextlib.ExitStack, directory: Path, chain: Sequence[DiskFile]) -> list[DiskFile]:
    """`chain` under an empty qcow2 file, which names no backing file: the command line joins them."""
    fd, size = scratch(closing, directory), chain[-1].size
    options = "lazy_refcounts=off,cluster_size=65536"
    cache.run("qemu-img", "create", "-qf", "qcow2", "-o", options, f"/proc/self/fd/{fd}", str(size), fds=(fd,))
    return [*chain, DiskFile(fd, "qcow2", size)]


def extents(fd: int, offset: int = 0) -> Iterator[tuple[int, int]]:
    """Where a sparse file's data starts and ends."""
    end = offset
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        yield start, (end := os.lseek(fd, start, os.SEEK_HOLE))


def frozen(closing: contextlib.ExitStack, directory: Path, chain: Sequence[DiskFile]) -> list[DiskFile]:
    """The disk as it is now, for good. Only its top file is copied, and by reference where the host can."""
    *below, top = chain
    copy = scratch(closing, directory, os.fstat(top.fd).st_size)
    for start, end in extents(top.fd):
        while start < end and (done := os.copy_file_range(top.fd, copy, end - start, start, start)):
            start += done
    os.fchmod(copy, 0o444)
    return [*shared(closing, below), top._replace(fd=copy)]


def shared(closing: contextlib.ExitStack, chain: Sequence[DiskFile]) -> list[DiskFile]:
    return [file._replace(fd=owned(closing, os.dup(file.fd))) for file in chain]


def with_disks(closing: contextlib.ExitStack, files: Files, disks: list[list[DiskFile]]) -> Files:
    """The same payload and layers, for an owner that may outlast theirs."""
    payload, *layers = (owned(closing, os.dup(fd)) for fd in (files.payload, *files.layers))
    return dataclasses.replace(files, payload=payload, disks=disks, layers=layers)


class Image(NamedTuple):
    """Either a user's disk or ordinary layers."""

    chain: list[DiskFile]
    layers: list[int]


def of_root(closing: contextlib.ExitStack, settings: Settings, layers: Sequence[str]) -> Image:
    if chain := of_image(closing, [settings.layer_dir / digest for digest in layers]):
        return Image(chain, [])
    return Image([], [owned(closing, os.open(settings.node_dir / "images" / name, os.O_RDONLY)) for name in layers])


def of_image(closing: contextlib.ExitStack, layers: Sequence[Path]) -> list[DiskFile]:
    """A user's disk and its snapshots. Empty if this is an ordinary image."""
    holders = [layer / disks.DIRECTORY for layer in layers if os.path.lexists(layer / disks.DIRECTORY)]
    if not holders or holders[0].parent != layers[0]:
        for newer in layers[0].glob(".dsec-disk-v[2-9]"):
            raise InvalidRequest(str(stored.other_format("the image's disk", int(newer.name[-1]))))
        return []
    if len(holders) < len(layers):
        raise InvalidRequest("a VM that boots its own disk takes no layers; upload the files instead")
    chain: list[DiskFile] = []
    for holder in holders:
        for path in sorted(holder.iterdir()) if stat.S_ISDIR(holder.lstat().st_mode) else [holder]:
            info = path.lstat()
            if not stat.S_ISREG(info.st_mode) or not info.st_mode & stat.S_IROTH:
                raise InvalidRequest(f"the image's /{disks.DIRECTORY} must hold only files that everyone may read")
            if len(chain) >= MAX_DEPTH:
                raise InvalidRequest(f"a disk has at most {MAX_DEPTH - 1} snapshots, one upon the other")
            fd = owned(closing, os.open(path, os.O_RDONLY))
            chain.append(DiskFile(fd, *disks.examine(os.pread(fd, disks.HEAD, 0), info.st_size)))
    if not chain:
        raise InvalidRequest(f"the image's /{disks.DIRECTORY} holds no disk")
    return chain


def pack(chain: Sequence[DiskFile], first: int, output: int) -> None:
    """Write the files from depth `first` on as a layer's tar, and close `output`."""
    with open(output, "wb") as stream, tarfile.open(fileobj=stream, mode="w|", bufsize=1 << 18) as archive:
        for depth, file in list(enumerate(chain))[first:]:
            member = tarfile.TarInfo(disks.file_name(depth))
            member.size = os.fstat(file.fd).st_size
            with open(f"/proc/self/fd/{file.fd}", "rb") as content:
                archive.addfile(member, content)
