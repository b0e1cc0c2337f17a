"""Seeded properties of the output buffer, the ledger, the tree stream and sizes."""

import contextlib
import io
import os
import random
import stat

import pytest

import dsec
from dsec_nodeagent.keeper.ledger import Ledger
from dsec_nodeagent.keeper.output import Output
from dsec_schemas import tree
from dsec_schemas.fields import parse_size


@pytest.mark.parametrize("seed", range(30))
def test_output_keeps_head_and_tail_and_all_that_a_follower_has_not_read(seed):
    chance = random.Random(seed)
    keep = chance.choice([0, 1, 7, 100, 10_000])
    output, whole, followed = Output(keep), b"", b""
    output.follow(0)
    for _ in range(60):
        output.append(data := chance.randbytes(chance.randrange(50)))
        whole += data
        start, block = output.read(len(followed), chance.randrange(60))
        assert start == len(followed)
        followed += block
        output.follow(len(followed))
    assert whole.startswith(followed)
    output.follow(None)
    kept, offset = b"", 0
    while offset < len(whole):
        start, block = output.read(offset, 33)
        kept, offset = kept + block, start + len(block)
    assert kept == (whole if len(whole) <= keep else whole[: keep // 2] + whole[len(whole) - (keep - keep // 2) :])


def test_the_ledger_never_takes_a_forgotten_operation_for_a_new_one():
    ledger, ids = Ledger(), [f"{client}-{n}" for n in range(1, 500) for client in "ab"]
    for op_id in ids:
        assert ledger.find(op_id) is None
        ledger.forget(op_id)
    for op_id in ids:
        with pytest.raises(dsec.NotFound):
            ledger.find(op_id)


@pytest.mark.parametrize("seed", range(40))
def test_no_stream_writes_outside_its_target(seed, tmp_path):
    chance, outside = random.Random(seed), tmp_path / "outside"
    outside.mkdir()
    names = [b"a", b"b"] * 12 + [b"..", b"../x", b"a/x", os.fsencode(outside / "x"), b""]
    for _ in range(5):
        stream = tree.HEADER.pack(stat.S_IFDIR | 0o755, 0, 0, 0, 0, 0)
        for _ in range(20):
            name, kind = chance.choice(names), chance.choice([stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK, 0])
            body = b"" if kind == stat.S_IFDIR else os.fsencode(chance.choice([outside, outside / "x", ".."]))
            stream += tree.HEADER.pack(kind | 0o700, 0, 0, 0, len(body), len(name)) + name + body if kind else tree.END
        with contextlib.suppress(OSError):
            tree.unpack(io.BytesIO(stream).read, os.fsencode(tmp_path / "target"))
    assert sorted(os.listdir(tmp_path)) == ["outside", "target"]
    assert not os.listdir(outside)


def test_a_cut_transfer_leaves_the_old_file(tmp_path):
    (tmp_path / "new").write_bytes(bytes(1000))
    (tmp_path / "old").write_text("old")
    stream = b"".join(tree.pack(os.fsencode(tmp_path / "new")))
    with pytest.raises(OSError, match="ended early"):
        tree.unpack(io.BytesIO(stream[:-1]).read, os.fsencode(tmp_path / "old"))
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "old").read_text()) == (["new", "old"], "old")


@pytest.mark.parametrize(
    ("text", "size"),
    [("1GiB", 2**30), ("1 gib", 2**30), ("512m", 2**29), ("2Gi", 2**31), ("1.5GB", 15 * 10**8), ("100", 100), (7, 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size
