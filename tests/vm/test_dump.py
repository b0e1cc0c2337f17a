"""Sifting a saved guest, against a stand-in for QEMU's writer and loader."""

import contextlib
import io
import os
import struct

from hypothesis import given, settings, strategies as st

from dsec_nodeagent.vm import dump
from dsec_nodeagent.vm.dump import PAGE

PAGES = 12
BLOCKS = {"base": PAGES * PAGE, "rest0": PAGES * PAGE, "pc.rom": PAGES * PAGE}
SECTION = b"\0\0\0\2"
DEVICES = b"\x04the state of the devices"
LOOKALIKE = (struct.pack(">Q", PAGE | 0x22) + b"\0") * (PAGE // 9)
CONTENTS = [bytes(PAGE), bytes(PAGE), b"a" * PAGE, b"b" * PAGE, LOOKALIKE.rjust(PAGE, b"x")]

word = struct.Struct(">Q").pack
HEAD = b"QEVM\0\0\0\3\1" + SECTION + b"\3ram\0\0\0\0\0\0\0\4" + word(sum(BLOCKS.values()) | 4)
HEAD += b"".join(bytes([len(name)]) + name.encode() + word(size) + word(0) for name, size in BLOCKS.items())


def save(*parts):
    stream, last = HEAD + word(0x10), None
    for part in parts:
        stream += b"~" + SECTION + b"\2" + SECTION
        for block, number, content in part:
            stream += word(number * PAGE | (8 if any(content) else 2) | 0x20 * (block == last))
            stream += (bytes([len(block)]) + block.encode()) * (block != last) + (content if any(content) else b"\0")
            last = block
        stream += word(0x10)
    return stream + b"~" + SECTION + DEVICES


def load(saved):
    memory = {name: bytearray(b"R" * size if name == "pc.rom" else size) for name, size in BLOCKS.items()}
    memory |= {name: bytearray(os.pread(fd, BLOCKS[name], 0)) for name, fd in saved.files.items()}
    stream = io.BytesIO(whole := os.pread(saved.stream, 1 << 20, 0))
    assert stream.read(len(HEAD)) == HEAD and whole.endswith(DEVICES)
    while True:
        offset, flags = divmod(int.from_bytes(stream.read(8)), PAGE)
        if flags == 0x10:
            if stream.read(10)[5] == DEVICES[0]:
                return memory
            continue
        if not flags & 0x20:
            block = memory[stream.read(stream.read(1)[0]).decode()]
        block[offset * PAGE : (offset + 1) * PAGE] = stream.read(PAGE) if flags & 8 else stream.read(1) * PAGE


def file_of(closing, data):
    os.pwrite(fd := dump.memory_file(closing, len(data)), data, 0)
    return fd


contents = st.sampled_from(CONTENTS)
block_contents = st.lists(contents, min_size=PAGES, max_size=PAGES)
rewrites = st.lists(st.tuples(st.sampled_from(list(BLOCKS)), st.integers(0, PAGES - 1), contents), max_size=4)


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.tuples(*[block_contents] * 3), block_contents, rewrites)
def test_a_sifted_guest_loads_as_it_was(tmp_path_factory, blocks, template, later):
    first = [(name, *page) for name, pages in zip(BLOCKS, blocks, strict=True) for page in enumerate(pages)]
    directory = tmp_path_factory.getbasetemp()
    with contextlib.ExitStack() as closing:
        whole = file_of(closing, save(first[:17], first[17:], later))
        paused = dump.of_stream(closing, directory, whole, {"base": file_of(closing, b"".join(template))})
        forked = dump.for_sharing(closing, directory, paused, {"base": BLOCKS["base"], "rest0": BLOCKS["rest0"]})
        assert load(paused) == load(forked) == load(dump.Dump(whole, {}))
        if not later:
            differing = [ours for ours, theirs in zip(blocks[0], template, strict=True) if ours != theirs and any(ours)]
            assert paused.held.get("base", 0) == len(differing) * PAGE


def test_a_stream_of_another_form_is_kept_whole(tmp_path):
    with contextlib.ExitStack() as closing:
        for stream in (b"QEVM and no more", HEAD + word(0x40), save([("base", 0, CONTENTS[2])])[:-100]):
            assert (
                os.pread(dump.of_stream(closing, tmp_path, file_of(closing, stream), {}).stream, 1 << 20, 0) == stream
            )
