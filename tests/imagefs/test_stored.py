"""A catalog, an index and a blob of format 1 still open. The samples are never made anew."""

import hashlib
import zlib
from pathlib import Path

from dsec_imagefs import chunks, contents, events
from dsec_imagefs.catalog import Catalog
from dsec_imagefs.erofs import BLOCK
from dsec_imagefs.index import Index
from dsec_schemas.images import pinned

STORED = Path(__file__).parent / "stored/v1"
IMAGE = "ea59ffdfbddb973c4d8d4afd34ee75d538abee49fd528149195aeebbbc6bef9a"


def test_an_image_of_format_1_opens():
    catalog = Catalog()
    for sequence, line in enumerate((STORED / "catalog.jsonl").read_bytes().splitlines(), 1):
        catalog.apply(sequence, "project", events.parse(line))
    assert not any(catalog.outcomes.values())
    image = catalog.lookup("project", "sample:v1")
    assert (image.digest, image.tags, image.config.env) == (IMAGE, {"sample:v1"}, {"K": "v"})
    for name in ("sample:v1", "sample@other", "docker://sample", "docker://sample@sha256:other"):
        assert catalog.lookup("project", pinned(name, IMAGE)) is image

    layer = catalog.sound(image.layers[0])
    index = Index((STORED / layer.index).read_bytes())
    assert (index.digest, hashlib.sha256(index.data).hexdigest()) == (layer.digest, layer.index_sha256)
    inodes = {path: inode for path, _, inode in contents.metadata(index).walk()}
    assert (inodes[b"d"].mode, inodes[b"d"].uid, inodes[b"l"].target) == (0o40750, 7, b"d/f")
    assert inodes[b"gone"].is_whiteout and inodes[b"d/f"].xattrs == {b"user.k": b"v"}

    span = inodes[b"d/f"].address * BLOCK, inodes[b"d/f"].size
    [number] = index.covering(*span)
    blob, offset, length, crc = index.location(number)
    frame = (STORED / blob).read_bytes()[offset : offset + length]
    assert zlib.crc32(frame) == crc
    assert index.cut([chunks.unpack(index.id(number), frame)], *span) == b"stored\n"
    assert catalog.profiles[layer.digest].chunks == 1 << number
