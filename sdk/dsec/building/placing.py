"""Where copied files land in an image, as the items of a new layer.

A layer's directory hides a link below it and overrides the attributes below it. So each path is followed
through the image's links, and each directory on the way is written again as the image has it.
"""

import copy
import posixpath
import tarfile
import time

from dsec.files import AsyncFiles, Entry
from dsec.image_pack import Item
from dsec_schemas.errors import FileNotFound, InvalidRequest

_MAX_LINKS = 40


class Placer:
    def __init__(self, files: AsyncFiles) -> None:
        self.items: list[Item] = []
        self.owner: tuple[int, int] | None = None
        """Of all that is new, in place of the source's."""
        self.mode: int | None = None
        self.changed = False
        self._files = files
        self._real = {"/": "/"}
        """Directories that are in the layer, by each path that leads to them."""
        self._directories = {"/"}
        self._others: dict[str, str | None] = {}
        """All else that is in the layer, by real path, with its target if it is a link."""
        self._listings: dict[str, dict[str, Entry]] = {}
        """What the image has."""

    async def set_owner(self, who: str, *, login_group: bool = False) -> None:
        """`user[:group]`, by name or number. With no group it is the user's own number, or its `login_group`."""
        user, _, group = who.partition(":")
        account = await self._look_up("user", "/etc/passwd", user)
        if group:
            self.owner = int(account[2]), int((await self._look_up("group", "/etc/group", group))[2])
        else:
            self.owner = int(account[2]), int(account[3 if login_group else 2])

    async def _look_up(self, kind: str, table: str, name: str) -> list[str]:
        try:
            rows = [line.split(":") for line in (await self._files.read_text(table, max_size=2**24)).splitlines()]
        except FileNotFound:
            rows = []
        rows = [row for row in rows if len(row) > 3 and row[2].isdecimal() and (kind == "group" or row[3].isdecimal())]
        if found := next((row for row in rows if name in (row[0], row[2])), None):
            return found
        if name == "root" or (name.isdecimal() and len(name) < 11):
            return [name, "", name.replace("root", "0"), "0"]
        raise InvalidRequest(f"the image has no {kind} {name!r}")

    async def is_directory(self, path: str) -> bool:
        try:
            return (await self._files.stat(f"{path}/.")).is_dir
        except FileNotFound:
            return False

    async def directory(self, path: str, source: tarfile.TarInfo | None = None, links: int = 0) -> str:
        """See that the layer has this directory, with the attributes of `source` if given. Returns its real path."""
        if path not in self._real or source:
            self._real[path] = await self._add_directory(path, source, links)
        return self._real[path]

    async def _in_image(self, real: str) -> Entry | None:
        parent, name = posixpath.split(real)
        if parent not in self._listings:
            self._listings[parent] = {entry.name: entry for entry in await self._files.list(parent)}
        return self._listings[parent].get(name)

    async def _follow(self, link: str, target: str, links: int) -> str:
        if links >= _MAX_LINKS:
            raise InvalidRequest(f"{link} leads through a loop of links")
        real = "/" if target.startswith("/") else posixpath.dirname(link)
        for part in target.split("/"):
            real = await self.directory(posixpath.normpath(posixpath.join(real, part)), links=links + 1)
        return real

    async def _add_directory(self, path: str, source: tarfile.TarInfo | None, links: int) -> str:
        above, name = posixpath.split(path)
        real = posixpath.join(await self.directory(above, links=links), name)
        if target := self._others.get(real):
            return await self._follow(real, target, links)
        existing = None if real in self._others else await self._in_image(real)
        if existing and existing.type == "symlink":
            return await self._follow(real, await self._files.realpath(real), links)
        if real in self._others or (existing and not existing.is_dir):
            raise InvalidRequest(f"{path} is a file in the image, so nothing can go inside it")
        if not existing:
            self._listings.setdefault(real, {})
        if source:
            self._add(real, Item(source))
        elif real not in self._directories:
            member = tarfile.TarInfo(real[1:])
            member.type, member.mode, member.mtime = tarfile.DIRTYPE, 0o755, int(time.time())
            member.uid, member.gid = self.owner or (0, 0)
            if existing:
                member.mode, member.uid, member.gid = existing.mode, existing.uid, existing.gid
                member.mtime = max(0, int(existing.mtime))
            self.changed |= not existing
            self.items.append(Item(member))
        self._directories.add(real)
        return real

    async def place(self, items: list[Item], target: str) -> None:
        """A file becomes `target`. What a directory holds goes inside `target`."""
        placed: dict[str, str] = {}
        for item in items:
            member = item.member
            path = posixpath.join(target, member.name).rstrip("/") or "/"
            if member.isdir():
                await self.directory(path, member if member.name else None)
                continue
            above, name = posixpath.split(path)
            placed[member.name] = real = posixpath.join(await self.directory(above), name)
            await self._make_room(real)
            self._others[real] = member.linkname if member.issym() else None
            if member.islnk():
                if member.linkname not in placed:
                    raise InvalidRequest(
                        f"{member.name!r} is a hard link to {member.linkname!r}, which is no earlier file"
                    )
                member.linkname = placed[member.linkname][1:]
            self._add(real, item)

    async def _make_room(self, real: str) -> None:
        """For what is no directory."""
        existing = await self._in_image(real)
        if real in self._directories or (existing and existing.is_dir):
            raise InvalidRequest(f"{real} is a directory in the image, so a file or a link cannot replace it")
        if self._others.get(real) or (existing and existing.type == "symlink"):
            self._real = {"/": "/"}  # paths may have led through that link

    def _add(self, real: str, item: Item) -> None:
        member = copy.copy(item.member)
        member.name, member.uname, member.gname = real[1:], "", ""
        member.uid, member.gid = self.owner or (member.uid, member.gid)
        member.mode = member.mode if self.mode is None else self.mode
        self.items.append(Item(member, item.content))
        self.changed = True
