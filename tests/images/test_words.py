"""A Dockerfile's quotes and variables mean what they mean in a shell."""

import random
import subprocess

import pytest

import dsec
from dsec.building.words import expand

VARIABLES = {"a": "x.y.z", "empty": ""}


def word(chance, depth=0):
    def variable():
        operator = chance.choice([":-", "-", ":+", "+"]) + word(chance, depth + 1) if depth < 2 else ""
        name, rest = chance.choice(["a", "empty", "unset"]), chance.choice([operator, "", "#*.", "##*.", "%.*", "%%.*"])
        return f"${{{name}{rest}}}"

    plain = ["k", "/", "$a/", "$unset/", "\\$", "\\\\", "\\'", "'$a \\'", '"$a \\" \\$ \\k \'"', '""']
    return "".join(variable() if chance.random() < 0.4 else chance.choice(plain) for _ in range(chance.randint(1, 4)))


def test_words_expand_as_in_bash():
    chance = random.Random(0)
    words = [word(chance) for _ in range(500)]
    script = "".join(f"v={text}; printf '%s\\n' \"$v\"\n" for text in words)
    expected = subprocess.check_output(["/bin/bash"], input=script, env=VARIABLES, text=True).splitlines()
    assert [expand(text, VARIABLES) for text in words] == expected


def test_another_escape_character():
    assert expand("c:\\dir`$a", VARIABLES, "`") == "c:\\dir$a"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('"open', "closing"),
        ("${a:-open", "closing"),
        ("${a/x/y}", "not supported"),
        ("${empty:?is needed}", "empty: is needed"),
        pytest.param("${a:-" * 100, "nest", id="deep"),
    ],
)
def test_bad_words(text, cause):
    with pytest.raises(dsec.InvalidRequest, match=cause):
        expand(text, VARIABLES)
