"""Quotes, escapes and variables in a Dockerfile's words. The parser leaves them in."""

import re
from collections.abc import Mapping

from dsec_schemas.errors import InvalidRequest

MAX_LENGTH, _MAX_NESTING, _MAX_PATTERN, _MAX_TRIMMED = 2**20, 32, 255, 2**13
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9]+")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|\}")


def expand(word: str, variables: Mapping[str, str], escape: str = "\\", *, quotes: bool = True) -> str:
    """Without `quotes`, as in a heredoc, they are ordinary characters."""
    return _Reader(word, variables, escape, quotes).until("", quoted=not quotes)


class _Reader:
    def __init__(self, word: str, variables: Mapping[str, str], escape: str, quotes: bool) -> None:
        self._word, self._variables, self._escape, self._quotes = word, variables, escape, quotes
        self._at = self._depth = 0

    def until(self, end: str, *, quoted: bool) -> str:
        self._depth += 1
        if self._depth > _MAX_NESTING:
            raise InvalidRequest(f"variables nest more than {_MAX_NESTING} deep")
        parts, length = [], 0
        while (letter := self._take()) != end:
            if not letter:
                raise InvalidRequest(f"{self._word[:200]} lacks a closing {end}")
            parts.append(self._part(letter, quoted))
            if (length := length + len(parts[-1])) > MAX_LENGTH:
                raise InvalidRequest(f"{self._word[:200]} expands to more than {MAX_LENGTH:,} characters")
        self._depth -= 1
        return "".join(parts)

    def _take(self) -> str:
        self._at += 1
        return self._word[self._at - 1 : self._at]

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._word, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _part(self, letter: str, quoted: bool) -> str:
        following = self._word[self._at : self._at + 1]
        if letter == "$":
            return self._variable()
        if letter == self._escape:
            special = following in ("$", self._escape) or (following == '"' and self._quotes)
            return self._take() if following and (special or not quoted) else letter * quoted
        if letter == '"' and not quoted:
            return self.until('"', quoted=True)
        if letter == "'" and not quoted:
            start, self._at = self._at, self._word.find("'", self._at) + 1
            if not self._at:
                raise InvalidRequest(f"{self._word[:200]} lacks a closing '")
            return self._word[start : self._at - 1]
        return letter

    def _variable(self) -> str:
        if not self._word.startswith("{", self._at):
            return self._variables.get(name, "") if (name := self._match(_NAME)) else "$"
        self._take()
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        if not (name and operator):
            raise InvalidRequest(f"this form of ${{...}} is not supported: {self._word[:200]}")
        value = self._variables.get(name, "")
        if operator == "}":
            return value
        other = self.until("}", quoted=not self._quotes)
        is_set = bool(value) if operator.startswith(":") else name in self._variables
        match operator[-1]:
            case "-":
                return value if is_set else other
            case "+":
                return other if is_set else ""
            case "?" if not is_set:
                raise InvalidRequest(f"{name}: {other or 'it must be set'}")
            case "#" | "%" if len(other) > _MAX_PATTERN:
                raise InvalidRequest(f"the pattern in {self._word[:200]} has more than {_MAX_PATTERN} characters")
            case "#" | "%" if len(value) > _MAX_TRIMMED:
                raise InvalidRequest(f"{name} has more than {_MAX_TRIMMED:,} characters, too many to trim")
            case "#" | "%":
                return _trim(value, other, operator)
        return value


def _trim(value: str, pattern: str, operator: str) -> str:
    """As in Docker, only `*` and `?` are special. What lies between two stars matches once, at its first place."""
    step = 1 if "#" in operator else -1
    first, *rest = (re.escape(part).replace(r"\?", ".") for part in pattern[::step].split("*"))
    between = "".join(f"(?>.*?{part})" for part in rest[:-1])
    last = "".join((".*" if len(operator) == 2 else ".*?") + part for part in rest[-1:])
    gone = re.match(first + between + last, value[::step], re.DOTALL)
    return value[::step][gone.end() :][::step] if gone else value
