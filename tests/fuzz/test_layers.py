"""A tar on its way to a layer and back: the builder, the EROFS writer and reader, the index and chunks."""

import contextlib
import hashlib
import stat
import subprocess
import tempfile

from dsec_imagefs import chunks, contents, erofs
from dsec_imagefs.builder import Refused
from dsec_imagefs.erofs.read import Metadata
from dsec_imagefs.erofs.write import serialize
from dsec_imagefs.index import Index, Location, Row
from dsec_schemas.errors import InfrastructureError
from tests.fuzz.fuzzing import fuzz, mutate
from tests.fuzz.tars import COMPRESSORS, odd_tar
from tests.imagefs.archives import Built, tar

LIMIT = 2**21


def exported(built):
    return tar(
        *(
            (member, built.image[address * erofs.BLOCK :][: member.size])
            for member, address in contents.members(built.metadata)
        )
    )


def shown(built):
    """What a sandbox would see. A directory that is only implied, and holds nothing, is not exported."""
    return {
        path: (
            (inode.mode, inode.uid, inode.gid, inode.mtime_ns, inode.own_xattrs, inode.target, inode.is_opaque),
            built.read(path) if stat.S_ISREG(inode.mode) else not (inode.is_dir or inode.target) and inode.address,
        )
        if not inode.is_whiteout
        else None
        for path, inode in built.inodes.items()
        if not inode.is_implied or inode.is_opaque
    }


@fuzz(700)
def test_a_tar_is_refused_or_comes_back_from_its_layer(chance):
    archive = odd_tar(chance)
    source = f"sha256:{hashlib.sha256(archive).hexdigest()}" if chance.random() < 0.3 else None
    try:
        built = Built(archive, max_size=LIMIT, source=source, at=chance.choice(["/", "/", "/a/b"]))
    except Refused:
        return
    assert shown(Built(exported(built))) == shown(built)


@fuzz(200)
def test_a_damaged_compressed_tar_is_refused_or_unchanged(chance):
    archive = odd_tar(chance)
    damaged = mutate(chance, chance.choice(COMPRESSORS)(archive))
    try:
        built = Built(damaged, max_size=LIMIT)
    except Refused:
        return
    is_an_empty_tar = not any(damaged[:512])
    assert is_an_empty_tar or built.index.digest == Built(archive).index.digest


def any_tree(chance):
    def inode(depth):
        kind = chance.choice([stat.S_IFDIR] * (2 if depth < 3 else 0) + [*erofs.FILE_TYPES.keys() - {stat.S_IFDIR}])
        made = erofs.Inode(stat.S_IFDIR if not depth else kind, chance.randrange(2**19), chance.randrange(2**19))
        made.mode, made.mtime_ns = made.mode | chance.randrange(0o10000), chance.randint(-(2**62), 2**62)
        for _ in range(chance.choice([0, 0, 0, 1, 3])):
            name = chance.choice([b"user.", b"trusted.", b"security."]) + b"n" * chance.choice([1, 2, 3, 240])
            made.xattrs[name] = chance.randbytes(chance.choice([0, 1, 5, chance.randint(3900, 4100), 20_000]))
        if stat.S_ISLNK(made.mode):
            made.target = b"t" * chance.choice([1, 4095, chance.randint(3950, 4095), chance.randint(1, 200)])
        elif made.is_dir:
            for _ in range(chance.choice([0, 1, 3, 40 if depth < 2 else 2])):
                name = chance.randbytes(chance.choice([1, 3, 200, 255])).translate(None, b"/\0.") or b"-"
                made.children[name] = chance.choice(others) if others and chance.random() < 0.2 else inode(depth + 1)
        if not made.is_dir:
            others.append(made)
        return made

    others = []
    return inode(0)


def attributes(inode):
    return inode.mode, inode.uid, inode.gid, inode.mtime_ns, inode.xattrs, inode.target


def listing(inode, path=b""):
    yield path, attributes(inode)
    for name, child in sorted(inode.children.items()):
        yield from listing(child, path + b"/" * bool(path) + name)


@fuzz(40)
def test_any_tree_is_read_back_and_passes_fsck(chance):
    image = b"".join(serialize(root := any_tree(chance), 1))
    layer = Metadata(lambda offset, size: image[offset : offset + size])
    assert [(path, attributes(inode)) for path, _, inode in layer.walk()] == list(listing(root))
    with tempfile.NamedTemporaryFile() as file:
        file.write(image + bytes(erofs.BLOCK))  # fsck reads a little past the last inode
        file.flush()
        checked = subprocess.run(["fsck.erofs", file.name], capture_output=True)
    assert not checked.returncode, checked.stderr[:300]


def any_index(chance):
    """And the bytes of each chunk."""
    parts = [chance.randbytes(chance.randint(1, 60)) for _ in range(chance.randint(2, 12))]
    superblock, *data, last = map(chunks.pack, parts)
    rows = [Row(chunk.id, chunk.size, Location(chance.choice("ab"), 7, len(chunk.frame), 9)) for chunk in data]
    return Index.of(rows, [superblock, last]), parts


@fuzz(300)
def test_an_index_gives_any_range_of_its_layer(chance):
    index, parts = any_index(chance)
    offset, size = chance.randrange(800), chance.randrange(300)
    found = index.cut([parts[number] for number in index.covering(offset, size)], offset, size)
    assert found == b"".join(parts).ljust(1100, b"\0")[offset : offset + size]


@fuzz(2000)
def test_a_damaged_index_is_refused_or_gives_true_metadata(chance):
    """Other damage is for its SHA-256 to find, which is checked before it is opened."""
    whole, parts = any_index(chance)
    with contextlib.suppress(chunks.Corrupt, InfrastructureError):
        index = Index(mutate(chance, whole.data))
        for number in filter(index.is_metadata, range(index.count)):
            assert index.metadata_chunk(number) in parts


@fuzz(2000)
def test_a_damaged_chunk_is_refused_or_unchanged(chance):
    chunk = chunks.pack(data := chance.randbytes(20) * chance.choice([1, 9, 6000]))
    with contextlib.suppress(chunks.Corrupt):
        assert chunks.unpack(chunk.id, mutate(chance, chunk.frame)) == data
