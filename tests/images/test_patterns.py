"""Wildcards in `.dockerignore` and in COPY."""

import pytest

import dsec
from dsec.building.context import Ignore
from dsec.building.patterns import matcher

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("pattern", "hidden", "kept"),
    [
        (r"\#n", "#n", "n"),
        (r"b\*", "b*", "b bc"),
        (r"\!a", "!a", "a"),
        ("**.pem", "k.pem .pem a/b/k.pem", "k.pem2 kxpem"),
        ("**/cache", "cache a/b/cache/c", "xcache"),
        ("a/**/z", "a/z a/b/c/z", "a/bz z"),
        ("a/**", "a/b a/b/c", "a ab"),
        ("**", "a a/b", ""),
        ("*.l?g", "a.log", "d/a.log a.LOG a.l/g"),
        ("a[[]0].txt", "a[0].txt", "a0.txt"),
        ("[^a-c]x", "dx", "bx"),
        (r"[a\-c\]]", "a - c ]", "b"),
        ("[&&~~]$(+", "&$(+ ~$(+", "a$(+"),
    ],
)
def test_what_a_line_hides(pattern, hidden, kept):
    assert list(filter(Ignore(pattern).hides, f"{hidden} {kept}".split())) == hidden.split()


def test_an_escaped_exception_keeps_its_directory_open():
    ignore = Ignore("*\n!\\#d/keep")
    assert not ignore.hides_all_in("#d") and not ignore.hides("#d/keep") and ignore.hides("#d/other")


def test_two_stars_in_a_source_are_one():
    assert list(filter(matcher("a**.t?t"), ["ab.txt", "a.txt", "b.txt"])) == ["ab.txt", "a.txt"]


@pytest.mark.parametrize("pattern", ["a[", "[]", "[^]", "[z-a]"])
def test_a_malformed_pattern_is_named(pattern):
    with pytest.raises(dsec.InvalidRequest, match="malformed"):
        Ignore(pattern)
