"""Values, frames, file trees and recipes, with no cluster."""

import contextlib
import io
import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from dsec_nodeagent.fncall import files
from dsec_nodeagent.fncall.languages import recipe_for
from dsec_schemas import tree
from dsec_schemas.call_values import dump_value, load_value
from dsec_schemas.calls import Outcome, frame, take_frame
from dsec_schemas.errors import InvalidRequest

seeded = settings(derandomize=True, database=None, deadline=None)
atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
keys = atoms | st.tuples(atoms) | st.frozensets(atoms, max_size=2)
values = st.recursive(keys | st.sets(keys), lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=8)


@seeded
@given(values)
def test_a_value_comes_back_as_it_went(value):
    loaded = load_value(dump_value(value))
    assert loaded == value and type(loaded) is type(value)


@pytest.mark.parametrize(
    "data",
    [
        *(b"", b"\xff", b"{}", b'{"set": [[]]}', b'{"eval": "1"}', b'{"int": 1}', b'{"dict": {"set": []}}'),
        b"[" * 100_000,
        dump_value([n * sys.hash_info.modulus for n in range(1000)]).join([b'{"set":', b"}"]),
    ],
    ids=lambda data: repr(data[:20]),
)
def test_what_is_not_a_value_is_refused(data):
    with pytest.raises(ValueError):
        load_value(data)


@seeded
@given(st.lists(st.lists(st.binary(), max_size=4), max_size=4), st.integers(1, 50))
def test_frames_survive_any_chunking(sent, step):
    stream, buffer, received = b"".join(frame(Outcome(), parts) for parts in sent), bytearray(), []
    for offset in range(0, len(stream), step):
        buffer += stream[offset : offset + step]
        while found := take_frame(Outcome, buffer):
            received.append(found[1])
    assert received == sent and not buffer


@seeded
@given(
    st.dictionaries(
        st.lists(st.sampled_from(["a", "a.b", "é"]), min_size=1, max_size=3).map("/".join),
        st.binary(),
        min_size=1,
        max_size=4,
    )
)
def test_files_unpack_as_given_unless_one_is_another_s_directory(given):
    clash = any(other.startswith(f"{path}/") for path in given for other in given)
    with tempfile.TemporaryDirectory() as top, pytest.raises(InvalidRequest) if clash else contextlib.nullcontext():
        tree.unpack(io.BytesIO(files.pack(given.items())).read, os.fsencode(top))
        assert {
            str(path.relative_to(top)): path.read_bytes() for path in Path(top).rglob("*") if path.is_file()
        } == given


def test_a_java_file_is_named_after_its_public_class():
    recipe = recipe_for("java", b"import java.util.*;\npublic final class Solution {\n  public class Inner {}\n}")
    assert (recipe.source, recipe.run.split()[-1]) == ("Solution.java", "Solution")
    assert recipe_for("java", b"class Main {}").source == "Main.java"
