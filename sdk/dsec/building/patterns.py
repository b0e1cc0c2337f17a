"""Docker's wildcards: those of Go's `filepath.Match`, and in `.dockerignore` also `**`."""

import functools
import itertools
import re
from collections.abc import Callable

from dsec_schemas.errors import InvalidRequest

MAX_LENGTH, MAX_DEEP = 4096, 4
SPECIAL = re.compile(r"[*?\[\\]")
_TOKEN = re.compile(r"\*\*/?|\[(?:\\.|[^]\\])+\]|\\?.", re.DOTALL)
_PLAIN = {"*": "[^/]*", "?": "[^/]", "[": "("}
"""A class that is never closed becomes a group that is never closed, and so an error."""
_FIRST = "(?>[^/]*?"
"""What lies between two stars matches once, at its first place: trying every other takes exponential time."""
_IN_CLASS = re.compile(r"(?:\\(.)|(.))(?:-\\?(.))?", re.DOTALL)


@functools.lru_cache(4096)
def matcher(pattern: str, *, deep: bool = False) -> Callable[[str], object]:
    """With `deep`, `**` stands for any number of directories."""
    if len(pattern) > MAX_LENGTH or (deep and pattern.count("**") > MAX_DEEP):
        raise InvalidRequest(f"a pattern has at most {MAX_LENGTH} characters and {MAX_DEEP} '**': {pattern[:200]!r}")
    tokens = _TOKEN.findall(pattern)
    parts = [_translate(token, deep) for token in tokens]
    if deep and tokens[-1] == "**":
        parts[-1] = ".*"
    if deep and tokens[0] == "**" and not SPECIAL.search(pattern, 2):  # `**.log` is any path that ends so
        parts[0] = ".*"
    stars = [place for place, token in enumerate(tokens) if token.startswith("*")]
    for star, following in itertools.pairwise(stars):
        if parts[following] == _PLAIN["*"] and parts[star] == _PLAIN["*"]:
            parts[star] = _FIRST
            parts[following - 1] += ")"
    try:
        return re.compile("".join(parts), re.DOTALL).fullmatch
    except re.error:
        raise InvalidRequest(f"the pattern {pattern!r} is malformed") from None


def _translate(token: str, deep: bool) -> str:
    if token.startswith("**"):
        return "(?:.*/)?" if deep else _PLAIN["*"]
    if token.startswith("[") and token != "[":
        negation = "^" if token.startswith("[^") else ""
        ranges = _IN_CLASS.findall(token[1 + len(negation) : -1])
        members = (re.escape(escaped or low) + (f"-{re.escape(high)}" if high else "") for escaped, low, high in ranges)
        return f"[{negation}{''.join(members)}]"
    return _PLAIN.get(token) or re.escape(token[-1])
