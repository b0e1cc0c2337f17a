"""Tars that are nearly right. Their checksums hold, so that a reader gets past the first check."""

import bz2
import gzip
import lzma
import tarfile

import zstandard

from tests.fuzz.fuzzing import EDGES, mutate, soup

COMPRESSORS = [
    lambda data: gzip.compress(data, 1, mtime=0),
    lambda data: zstandard.ZstdCompressor(write_checksum=True).compress(data),
    lambda data: lzma.compress(data, preset=0),
    lambda data: bz2.compress(data, 1),
]
_PARTS = ["a", "b", "a/", "b/", "a/", "b/", "/", "./", "é", "\udcff"] * 6
_PARTS += ["../", ".wh.", ".wh.a", ".wh..wh..opq", "n" * 200, "\0"]
_TYPES = [tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE] * 6 + [bytes([kind]) for kind in b"1113467\0SxgLKZ"]
_KEYS = ["mtime", "mtime", "size", "uid", "gid", "path", "linkpath", "hdrcharset"]
_KEYS += [f"GNU.sparse.{key}" for key in ("size", "realsize", "map", "name", "major", "minor", "offset", "numbytes")]
_KEYS += [f"SCHILY.xattr.{key}" for key in ("user.a", "user.", "trusted.overlay.opaque", "system.posix_acl_access")]
_VALUES = ["", "0", "1", "5", "-1", "-512", "-1.5", "1.25", "1e-9", "nan", "inf", "1e-99999999999999999999", "9" * 30]
_VALUES += ["0,1", "3,2,0,1", "0,99999", "1,-1", "BINARY", "a", "\udcff", "1_0.5"]
_SPARSE = [{}, {}, {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}, {"GNU.sparse.map": "2,1"}]


def _signed(header):
    header = bytearray(header.ljust(512, b"\0")[:512])
    header[148:156] = b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return bytes(header)


def _entry(chance):
    member = tarfile.TarInfo(soup(chance, _PARTS, 3))
    member.type, member.linkname = chance.choice(_TYPES), soup(chance, _PARTS, 3)
    member.mode, member.uid, member.mtime = chance.randrange(0o10000), chance.choice(EDGES), chance.choice(EDGES)
    member.devmajor, member.devminor = chance.choice([0, 1, 5000]), chance.choice([0, 300])
    member.uid %= 2**32
    data = chance.choice([b"", b"x", b"1\n2\n3\n".ljust(515, b"\0"), b"y" * 5000]) * member.isreg()
    member.size = len(data)
    if chance.random() < 0.4:
        odd = {chance.choice(_KEYS): chance.choice(_VALUES) for _ in range(chance.randint(1, 2))}
        sparse = chance.choice(_SPARSE)
        member.pax_headers = sparse | ({"GNU.sparse.realsize": "9"} if sparse else {}) | odd
    head = member.tobuf(chance.choice([tarfile.PAX_FORMAT] * 2 + [tarfile.GNU_FORMAT]), "utf-8")
    if chance.random() < 0.1:
        head = head[:-512] + _signed(mutate(chance, head[-512:]))
    elif chance.random() < 0.05:  # the size, or GNU's mark for more of a sparse map
        at, value = chance.choice([(124, b"\xff" * 10 + b"\xfe\0"), (124, b"\x80" + b"\x7f" * 11), (482, b"\1")])
        head = _signed(head[:at] + value + head[at + len(value) : 512]) + head[512:]
    return head + data + bytes(-len(data) % 512)


def odd_tar(chance):
    archive = b"".join(_entry(chance) for _ in range(chance.randint(1, 4))) + bytes(1024)
    return mutate(chance, archive) if chance.random() < 0.1 else archive
