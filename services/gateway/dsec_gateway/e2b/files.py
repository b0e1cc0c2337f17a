"""`envd`'s calls on files and directories, and its watches."""

import contextlib
import posixpath
import stat
from collections.abc import AsyncGenerator, Iterable

from pydantic import Field

from dsec import FileNotFound, InvalidRequest
from dsec.file_details import Details
from dsec.watch import AsyncWatch, FileEvent
from dsec_gateway.e2b.boxes import from_home
from dsec_gateway.e2b.messages import Body, moment
from dsec_gateway.e2b.rpc import Call, Json, Method, Streaming
from dsec_gateway.errors import Refusal

METADATA = "e2b."
"""The start of the extended attributes that hold a file's metadata."""
_WITH_ENTRIES = ".entries"
"""Ends the id of a watcher whose events describe their files, so that the gateway has nothing to remember."""
_TYPES = {stat.S_IFREG: "FILE_TYPE_FILE", stat.S_IFDIR: "FILE_TYPE_DIRECTORY"}


class Place(Body):
    path: str = ""


class Listing(Place):
    depth: int = Field(1, ge=0)


class Move(Body):
    source: str
    destination: str


class Watch(Place):
    recursive: bool = False
    include_entry: bool = False


class Watcher(Body):
    watcher_id: str


def metadata(details: Details) -> dict[str, str]:
    return {key.removeprefix(METADATA): value for key, value in details.attributes.items() if key.startswith(METADATA)}


def _mode(details: Details) -> int:
    """A link passes for its target, if it has one."""
    return details.target_mode or details.mode


def _entry(details: Details) -> Json:
    letters = stat.filemode(details.mode)
    return {
        "name": posixpath.basename(details.path) or "/",
        "path": details.path,
        "type": _TYPES.get(stat.S_IFMT(_mode(details)), "FILE_TYPE_SYMLINK" if details.target else "FILE_TYPE_FILE"),
        "size": str(details.size),
        "mode": _mode(details) & 0o777,
        "permissions": f"L{letters[1:]}" if details.target else letters,
        "owner": details.owner,
        "group": details.group,
        "modifiedTime": moment(details.mtime),
        "metadata": metadata(details),
    } | ({"symlinkTarget": details.target} if details.target else {})


async def _describe(call: Call, path: str) -> Details:
    return await call.box.sandbox.files.describe(from_home(path), user=call.user)


async def _require_directory(call: Call, path: str) -> None:
    details = await _describe(call, path)
    if details.target and not details.target_mode:
        raise FileNotFound(f"{details.path} is a link that leads nowhere")
    if not stat.S_ISDIR(_mode(details)):
        raise InvalidRequest(f"path is not a directory: {details.path}")


async def describe(call: Call) -> Json:
    return {"entry": _entry(await _describe(call, (await call.message(Place)).path))}


async def make_directory(call: Call) -> Json:
    path = (await call.message(Place)).path
    with contextlib.suppress(FileNotFound):
        await _require_directory(call, path)
        raise Refusal(409, f"directory already exists: {path}")
    await call.box.sandbox.files.mkdir(from_home(path), user=call.user)
    return {"entry": _entry(await _describe(call, path))}


async def move(call: Call) -> Json:
    body = await call.message(Move)
    await call.box.sandbox.files.rename(from_home(body.source), from_home(body.destination), user=call.user)
    return {"entry": _entry(await _describe(call, body.destination))}


async def list_directory(call: Call) -> Json:
    body = await call.message(Listing)
    try:
        found = await call.box.sandbox.files.walk(from_home(body.path), depth=body.depth or 1, user=call.user)
    except FileNotFound:
        await _require_directory(call, body.path)
        raise
    return {"entries": [_entry(details) for details in found]}


async def remove(call: Call) -> Json:
    if not (path := (await call.message(Place)).path):  # it would stand for the whole home
        raise InvalidRequest("path: name what to remove")
    with contextlib.suppress(FileNotFound):
        await call.box.sandbox.files.remove(from_home(path), recursive=True, user=call.user)
    return {}


def _events(changes: Iterable[FileEvent], with_entries: bool) -> list[Json]:
    return [
        {"name": name, "type": f"EVENT_TYPE_{kind.upper()}"}
        | ({"entry": _entry(details)} if details and with_entries else {})
        for kind, name, details in changes
    ]


async def _start_watch(call: Call, body: Watch) -> AsyncWatch:
    await _require_directory(call, body.path)
    return await call.box.sandbox.files.watch(from_home(body.path), recursive=body.recursive, user=call.user)


async def watch_directory(call: Call) -> AsyncGenerator[Json, None]:
    body = await call.message(Watch)
    async with await _start_watch(call, body) as watch:
        yield {"start": {}}
        while True:
            for event in _events(await watch.changes(wait=True), body.include_entry):
                yield {"filesystem": event}


async def create_watcher(call: Call) -> Json:
    watch = await _start_watch(call, body := await call.message(Watch))
    return {"watcherId": watch.id + _WITH_ENTRIES * body.include_entry}


async def _watcher(call: Call) -> tuple[AsyncWatch, bool]:
    given = (await call.message(Watcher)).watcher_id
    return await call.box.sandbox.files.watching(given.removesuffix(_WITH_ENTRIES)), given.endswith(_WITH_ENTRIES)


async def watcher_events(call: Call) -> Json:
    watch, with_entries = await _watcher(call)
    return {"events": _events(await watch.changes(), with_entries)}


async def remove_watcher(call: Call) -> Json:
    await (await _watcher(call))[0].close()
    return {}


methods: dict[str, Method] = {
    "Stat": describe,
    "MakeDir": make_directory,
    "Move": move,
    "ListDir": list_directory,
    "Remove": remove,
    "WatchDir": Streaming(watch_directory, {"keepalive": {}}),
    "CreateWatcher": create_watcher,
    "GetWatcherEvents": watcher_events,
    "RemoveWatcher": remove_watcher,
}
