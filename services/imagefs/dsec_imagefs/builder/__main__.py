"""Load everything, give up every right, and only then read the tar."""

import contextlib
import fcntl
import json
import os
import resource
import sys
from typing import BinaryIO

from dsec_common import linux
from dsec_imagefs import chunks
from dsec_imagefs.builder import DATA, METADATA, RECORD, REPORT, Job, Refused, Report
from dsec_imagefs.builder.archive import UNREADABLE, Archive
from dsec_imagefs.builder.chunker import Chunker
from dsec_imagefs.builder.tree import Tree
from dsec_imagefs.erofs.write import serialize

_USER = 65533
"""Reserved on Debian and Ubuntu, so no account has it."""
_LIMITS = {
    resource.RLIMIT_AS: 4 * 2**30,
    resource.RLIMIT_CPU: 4 * 3600,
    resource.RLIMIT_NPROC: 1024,
    resource.RLIMIT_NOFILE: 0,
    resource.RLIMIT_FSIZE: 0,
    resource.RLIMIT_CORE: 0,
}


def confine(empty_directory: str) -> None:
    linux.unshare(linux.CLONE_NEWNET | linux.CLONE_NEWIPC)
    os.chroot(empty_directory)
    os.chdir("/")
    os.setgroups([])
    os.setresgid(_USER, _USER, _USER)
    os.setresuid(_USER, _USER, _USER)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    for kind, limit in _LIMITS.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)


def build(job: Job, source: BinaryIO, out: BinaryIO, threads: int) -> Report:
    """Whatever is wrong with the tar, this raises `Refused`."""

    def emit(chunk: chunks.Chunk, kind: int = DATA) -> None:
        out.write(RECORD.pack(kind, chunk.id, chunk.size, len(chunk.frame)) + chunk.frame)

    chunker, tree = Chunker(emit, threads), Tree(job)
    try:
        archive = Archive(source, job)
        for member in archive:
            tree.add(member, lambda file: chunker.add(archive.reader(file), file.size))
    except UNREADABLE as error:
        raise Refused(f"it is damaged, cut short or not a tar archive ({error})") from None
    chunker.finish()
    for chunk in chunks.pack_metadata(*serialize(tree.root, chunker.next_block)):
        emit(chunk, METADATA)
    return Report(opaque=tree.root.is_opaque, notes=tree.notes())


def main() -> None:
    job = Job(*json.loads(sys.argv[1]))
    threads = min(4, len(os.sched_getaffinity(0)))
    sys.setswitchinterval(0.0002)  # the compressing threads need the lock often, and only for a moment
    for fd in (0, 1):
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, 2**20)
    with open(0, "rb", buffering=2**18) as source, open(1, "wb", buffering=2**18) as out:
        confine(sys.argv[2])
        try:
            report = build(job, source, out, threads)
        except Refused as error:
            report = Report(refusal=str(error))
        except MemoryError:
            report = Report(refusal="its headers need more than 4 GiB of memory")
        text = json.dumps(report).encode()
        out.write(RECORD.pack(REPORT, b"", 0, len(text)) + text)
    os._exit(0)  # freeing a large tree takes a while


if __name__ == "__main__":
    main()
