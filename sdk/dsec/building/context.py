"""The build context: a directory on the caller's machine, less what `.dockerignore` names. No link leads out of it."""

import asyncio
import functools
import os
import posixpath
import stat
from pathlib import Path

from dsec import image_pack
from dsec.building.dockerfile import read_text
from dsec.building.patterns import SPECIAL, matcher
from dsec.image_pack import Item
from dsec_schemas.errors import InvalidRequest

_MAX_LINKS = 40


def clean(path: str) -> str:
    """Relative to a root that `..` cannot leave, which itself is ""."""
    return posixpath.normpath(f"/{path.lstrip('/')}")[1:]


class Ignore:
    """The last line that matches a path, or a directory above it, decides."""

    def __init__(self, text: str) -> None:
        lines = [line.strip() for line in text.split("\n") if not line.startswith("#")]
        rules = [(line.startswith("!"), clean(line.removeprefix("!").strip())) for line in lines]
        self._rules = [(keeps, matcher(pattern, deep=True)) for keeps, pattern in reversed(rules) if pattern]
        self._kept = [SPECIAL.split(pattern)[0] for keeps, pattern in rules if keeps and pattern]
        self._rule = functools.lru_cache(4096)(self._last_rule)

    def _last_rule(self, path: str) -> int:
        above = self._rule(posixpath.dirname(path)) if "/" in path else len(self._rules)
        return next((number for number in range(above) if self._rules[number][1](path)), above)

    def hides(self, path: str) -> bool:
        return bool(path) and (number := self._rule(path)) < len(self._rules) and not self._rules[number][0]

    def hides_all_in(self, directory: str) -> bool:
        below = f"{directory}/"
        return self.hides(directory) and not any(
            kept.startswith(below) or below.startswith(kept) for kept in self._kept
        )


class Context:
    where = "the build context, or .dockerignore leaves it out"

    def __init__(self, root: Path, dockerfile: Path) -> None:
        self._root = root.resolve()
        files = [path for path in (Path(f"{dockerfile}.dockerignore"), root / ".dockerignore") if path.is_file()]
        self._ignore = Ignore(read_text(files[0]) if files else "")

    async def names(self, directory: str) -> list[str]:
        path = self._root / self._follow(directory)
        return sorted(os.listdir(path)) if path.is_dir() else []

    async def items(self, path: str) -> list[Item]:
        return await asyncio.to_thread(self._items, self._follow(path)) if not self._ignore.hides_all_in(path) else []

    def _items(self, top: str) -> list[Item]:
        def inside(name: str) -> str:
            return posixpath.join(top, name)

        path, first_names = self._root / top, image_pack.FirstNames()
        if not (path.is_file() or path.is_dir()):
            return []
        found = [(str(path), "", path.stat())]
        if path.is_dir():
            found += image_pack.walk(path, skip=lambda name: self._ignore.hides_all_in(inside(name)))
        wanted = {""} if not self._ignore.hides(top) else set()
        for _, name, status in reversed(found[1:]):  # a hidden directory stays for the sake of what it holds
            if (stat.S_ISDIR(status.st_mode) and name in wanted) or not self._ignore.hides(inside(name)):
                wanted |= {name, posixpath.dirname(name)}
        return [image_pack.item(*entry, first_names) for entry in found if entry[1] in wanted]

    def _follow(self, path: str) -> str:
        """As if the context were the root."""
        done, pending, links = "", path.split("/")[::-1], 0
        while pending:
            step = clean(posixpath.join(done, pending.pop()))
            if not (self._root / step).is_symlink():
                done = step
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise InvalidRequest(f"{path} leads through a loop of links")
            target = os.readlink(self._root / step)
            done = "" if target.startswith("/") else done
            pending += target.split("/")[::-1]
        return done
