"""Text from users and from graded code: Dockerfiles, wildcards, JUnit reports, call values, network rules."""

import contextlib
import fnmatch
import re
import tempfile
from pathlib import Path

import pytest

from dsec import junit
from dsec.building import dockerfile, words
from dsec.building.context import Ignore
from dsec.building.patterns import matcher
from dsec_schemas import network
from dsec_schemas.call_values import dump_value, load_value
from dsec_schemas.errors import InvalidRequest
from tests.fuzz.fuzzing import fuzz, mutate, plain_value, soup

DOCKERFILE = b"""# escape=\\
ARG A=1
FROM --platform=linux/amd64 python AS one
ENV B="x $A" \\
    C=${A:-2}
COPY --chown=1:1 <<-"EOF" a*.txt /w/
\ttext
\tEOF
RUN ["sh", "-c", "true"]
USER u
"""


@fuzz(400)
def test_a_dockerfile_is_read_or_refused(chance):
    known = [b"\n", b"\\\n", b" ", b"=", b'"', b"<<", b"--", b"\r", b"#", b"[", b"\nENV ", b"\nFROM ", b"\xef\xbb\xbf"]
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(InvalidRequest):
        file.write(mutate(chance, DOCKERFILE, known))
        file.flush()
        for stage in dockerfile.parse(Path(file.name)).stages:
            for instruction in stage.instructions:
                assert instruction.name != "ENV" or len(instruction.words) % 2 == 0


@fuzz(3000)
def test_a_word_is_expanded_or_refused(chance):
    known = ["$", "${a", "${u", "}", "}", ":-", "+", "?", "#", "%", "*", "[", "]", "'", '"', "\\", "x", "é", "$a"]
    with contextlib.suppress(InvalidRequest):
        assert len(words.expand(soup(chance, known), {"a": "x[x]"}, quotes=chance.random() < 0.8)) <= words.MAX_LENGTH


@fuzz(2000)
def test_trimming_takes_the_shortest_or_the_longest_match(chance):
    value, pattern = soup(chance, list("ab."), 8), soup(chance, list("ab.*?"), 5)
    starts = [cut for cut in range(len(value) + 1) if fnmatch.fnmatchcase(value[:cut], pattern)] or [0]
    ends = [cut for cut in range(len(value) + 1) if fnmatch.fnmatchcase(value[cut:], pattern)] or [len(value)]
    found = [words.expand(f"${{v{operator}{pattern}}}", {"v": value}) for operator in ("#", "##", "%", "%%")]
    assert found == [value[starts[0] :], value[starts[-1] :], value[: ends[-1]], value[: ends[0]]]


@fuzz(2000)
def test_a_wildcard_matches_as_the_plain_expression_does(chance):
    meanings = {"a": "a", "b": "b", "/": "/", "?": "[^/]", "*a": "[^/]*a", "*/": "[^/]*/", "/**/": "/(.*/)?"}
    parts = chance.choices(list(meanings), k=chance.randint(1, 4))
    pattern, plain = "".join(parts), re.compile("".join(map(meanings.get, parts)))
    for path in (soup(chance, list("aab/"), 7) for _ in range(10)):
        assert bool(matcher(pattern, deep=True)(path)) == bool(plain.fullmatch(path))


@fuzz(1000)
@pytest.mark.filterwarnings("error")
def test_any_ignore_file_is_read_or_refused(chance):
    with contextlib.suppress(InvalidRequest):
        ignore = Ignore(soup(chance, list("*?[]^-\\!/.a#\n")))
        assert ignore.hides("a") or not ignore.hides_all_in("a")


REPORT = b"""<?xml version="1.0" encoding="utf-8"?><testsuites><testsuite>
<testcase classname="test_a.TestB" name="test_c[1]"/>
<testcase classname="test_a" name="test_d"><failure message="&lt;">text</failure></testcase>
</testsuite></testsuites>"""


@fuzz(2000)
def test_any_report_has_an_outcome_for_each_required_test(chance):
    known = [b"<a>", b"</a>", b"<skipped/>", b"&x;", b"<!DOCTYPE a>", b"utf-16", b"big5", b"idna", b"<![CDATA[", b"."]
    report, failing = mutate(chance, REPORT, known), "test_a.py::test_d"
    found = junit.outcomes(report, [failing, "other"])
    assert found["other"] == "missing" and (found[failing] != "passed" or b"<failure " not in report)


def any_value(chance, depth=0):
    def some(make):
        return [make() for _ in range(chance.randrange(4))]

    def key():
        return chance.choice([2**70, -(2**63), "k", "\udcff", b"\0", 1j, (1, (2,)), frozenset([1]), float("inf")])

    match chance.randrange(6 if depth < 3 else 2):
        case 0:
            return key()
        case 1:
            return plain_value(chance, 2)
        case 2:
            return set(some(key))
        case 3:
            return {one: any_value(chance, depth + 1) for one in some(key)}
    return chance.choice([list, tuple])(some(lambda: any_value(chance, depth + 1)))


@fuzz(2000)
def test_a_call_value_comes_back_and_other_bytes_are_refused_or_plain(chance):
    data = dump_value(value := any_value(chance))
    assert load_value(data) == value
    known = [b'{"%s":' % kind for kind in (b"int", b"dict", b"set", b"tuple", b"bytes", b"complex")]
    with contextlib.suppress(ValueError):
        value = load_value(mutate(chance, data, [*known, b"[", b"]", b"}", b",", b"1e999", b'""']))
        with contextlib.suppress(ValueError):
            assert dump_value(value)


@fuzz(2000)
def test_a_network_rule_is_read_or_refused(chance):
    known = ["pypi:", "hide=", "before=", "2020-01-01", "t00+23", "a", "*.", ".", ":", "/", "1", "0.0.0.0", ",", "²"]
    with contextlib.suppress(ValueError):
        rule = network.parse(soup(chance, known, 5))
        assert getattr(rule, "port", None) is None or 0 < rule.port < 65536
