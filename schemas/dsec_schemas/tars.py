"""What `tarfile` needs before it reads an untrusted tar, in the cluster's builder or on the caller's machine."""

import lzma
import struct
import tarfile
import zlib
from typing import Any, Self

UNREADABLE = (
    tarfile.TarError,
    lzma.LZMAError,
    zlib.error,
    struct.error,
    EOFError,
    ValueError,
    IndexError,
    OverflowError,
    RecursionError,
)
"""What it and the decompressors raise on bad input. Those of gzip and bzip2 also raise `OSError`, with no errno."""
MAX_HEADER = 2**20
MAX_GLOBAL_FIELDS = 64
"""`tarfile` copies them into every later entry."""
_EXTENDED = b"xgXLK"
"""The types whose content is more of the next entry's header."""


class Member(tarfile.TarInfo):
    """For `TarFile(tarinfo=...)`. Its numbers are ones that a file can have."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            member = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(error) from None  # or a damaged header would pass for the end of the archive
        if not abs(member.mtime) < 2**40:
            member.mtime = 0
        if fault := member._fault():
            raise tarfile.ReadError(f"{member.name[:200]!r} has {fault}")
        return member

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """The hook that `tarfile` has for subclasses. It sees each block of a header, before the content is read."""
        if self.size < 0 or (self.type in _EXTENDED and self.size > MAX_HEADER):
            raise tarfile.ReadError(f"a header gives the size {self.size:,}; its own limit is {MAX_HEADER:,} bytes")
        if len(archive.pax_headers) > MAX_GLOBAL_FIELDS:
            raise tarfile.ReadError(f"its global headers have more than {MAX_GLOBAL_FIELDS} fields")
        return super()._proc_member(archive)  # type: ignore[misc]

    def _fault(self) -> str | None:
        if not 0 <= self.size < 2**63:
            return "an impossible size"
        if (self.ischr() or self.isblk()) and not (0 <= self.devmajor < 2**12 and 0 <= self.devminor < 2**20):
            return "an impossible device number"
        end = 0
        runs: Any = self.sparse or ()
        for offset, length in runs:
            if (offset or length) and not end <= offset <= (end := offset + length) <= self.size:
                return "a map of holes that is out of order"
        return None
