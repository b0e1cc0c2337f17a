"""Inputs that once got a wrong value, an unclear error or no end."""

import bz2
import contextlib
import os
import tarfile

import pytest
import zstandard

from dsec import junit
from dsec.building import dockerfile, origins, words
from dsec.building.patterns import matcher
from dsec.sources import bundles
from dsec_imagefs import contents
from dsec_imagefs.builder import Refused
from dsec_nodeagent.changes import steering
from dsec_nodeagent.network import relay
from dsec_schemas.errors import InvalidRequest
from tests.fuzz.fuzzing import in_time
from tests.fuzz.test_channels import HELLO
from tests.imagefs.archives import Built, entry, symlink, tar

FIRST = tar(entry("first", b"1"))[:1024]
DEEP = "d/" * 2000


@pytest.fixture(autouse=True)
def bounded():
    with in_time():
        yield


def with_fields(data=b"", **fields):
    return tar(entry("f", data, pax_headers={key.replace("_", "."): value for key, value in fields.items()}))


def sized(kind, size):
    return entry("f", type=kind, size=size)[0].tobuf(tarfile.GNU_FORMAT) + bytes(1024)


BAD = {
    "damaged header": (b"?" + FIRST[1:] + bytes(1024), "checksum"),
    "size that leads back": (sized(tarfile.REGTYPE, -512), "size"),
    "negative size in pax": (with_fields(size="-5"), "size"),
    "huge header": (sized(tarfile.XHDTYPE, 2**70), "header"),
    "holes out of order": (with_fields(b"abc", GNU_sparse_map="3,2,0,1", GNU_sparse_size="5"), "holes"),
    "device": (tar(entry("f", type=tarfile.CHRTYPE, devmajor=4096)), "device number"),
    "global fields": (
        tarfile.TarInfo.create_pax_global_header({f"k{number}": "" for number in range(65)}) + tar(entry("f")),
        "global headers",
    ),
}


@pytest.mark.parametrize(("rest", "cause"), BAD.values(), ids=BAD)
def test_every_reader_refuses_a_tar_that_goes_bad(tmp_path, rest, cause):
    (path := tmp_path / "bad.tar").write_bytes(FIRST + rest)
    with pytest.raises(Refused, match=cause):
        Built(FIRST + rest)
    with pytest.raises(InvalidRequest, match=cause), contextlib.ExitStack() as stack:
        origins.unpacked(str(path), stack)
    with pytest.raises(InvalidRequest, match=cause), path.open("rb") as file:
        bundles.Tar(file)


def test_damaged_bzip2_is_no_fault_of_the_machine():
    with pytest.raises(InvalidRequest, match="damaged"), bundles.readable():
        bz2.decompress(b"BZh9" + bytes(100))


@pytest.mark.parametrize("text", ["nan", "inf", "1e-99999999999999999999"])
def test_an_impossible_time_is_zero(text):
    assert Built(with_fields(mtime=text)).inodes["f"].mtime_ns == 0


def test_a_time_counts_from_the_second_of_two_pax_headers():
    assert Built(with_fields(comment="c")[:1024] + with_fields(mtime="1.5")).inodes["f"].mtime_ns == 1_500_000_000


def test_a_fine_time_before_1970_is_exported():
    [(member, _)] = contents.members(Built(with_fields(mtime="-1.25")).metadata)
    assert float(member.pax_headers["mtime"]) == -1.25


def test_zstd_may_begin_with_a_frame_to_skip():
    assert Built(b"\x50\x2a\x4d\x18\4\0\0\0size" + zstandard.compress(with_fields(b"1"))).read("f") == b"1"


def test_links_do_not_deepen_a_tree_without_end():
    with pytest.raises(Refused, match="directories deep"):
        Built(tar(*(symlink("l/" * count + "l", DEEP) for count in range(3)), entry("l/l/l/f")))


def test_wildcards_take_no_exponential_time():
    assert not matcher("*a" * 40 + "b")("a" * 255)
    assert words.expand("${v%%b" + "*a" * 40 + "}", {"v": "a" * 8000}) == "a" * 8000
    for pattern in ("**/a/" * 30, "[" * 100_000):
        with pytest.raises(InvalidRequest, match="at most"):
            matcher(pattern, deep=True)


def test_brackets_are_plain_when_trimming():
    assert words.expand("${v#[ab]}", {"v": "[ab]c"}) == "c"


def test_a_long_dotted_key_is_a_change_and_is_not_parsed(tmp_path):
    (tmp_path / "pyproject.toml").write_text("a." * 8000 + "a = 1")
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, directory := os.open(tmp_path, os.O_RDONLY))
        assert steering._settings(directory, "pyproject.toml") != {}


def test_a_long_directive_is_refused_at_once(tmp_path):
    (path := tmp_path / "Dockerfile").write_text("# syntax=" + "a" * 2**21)
    with pytest.raises(InvalidRequest, match="a line has at most"):
        dockerfile.parse(path)


def test_a_continued_line_of_nothing_is_refused(tmp_path):
    (path := tmp_path / "Dockerfile").write_text("FROM a\n\\\n")
    with pytest.raises(InvalidRequest, match="no instruction"):
        dockerfile.parse(path)


def test_a_report_cannot_multiply_itself():
    declared = b'<!DOCTYPE a [<!ATTLIST testcase name CDATA "' + b"n" * 2**20 + b'">]>'
    assert junit.outcomes(declared + b"<a>" + b"<testcase/>" * 100_000 + b"</a>", ["t"]) == {"t": "missing"}
    assert len(junit.outcomes(b'<!DOCTYPE a><testcase name="t" classname="' + b"A." * 500_000 + b'A"/>', [])) == 1


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_server_name_that_is_not_ascii_is_vetted_and_not_logged():
    assert relay.hosts_asked_for(HELLO.replace(b"example", b"\xe9xample")) == ["éxample.test"]
