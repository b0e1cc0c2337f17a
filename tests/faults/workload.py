"""Clients that create, use and stop sandboxes while faults happen, and note every call.

A command appends its own word to a list in the sandbox and prints the list, so a lost or repeated one shows.
"""

import asyncio
import contextlib
import itertools
import random
import time
from dataclasses import dataclass, field

import dsec
from tests.faults import schedule
from tests.faults.hosts import NODES

RESIDENTS, VISITORS = 2, 4
"""Clients that keep a sandbox for as long as it lives, and clients that take one after another."""
PATIENCE = 100


@dataclass
class Call:
    verb: str
    subject: str
    """A sandbox's id, or for "create" the label of the request."""
    word: str = ""
    began: float = 0
    ended: float = 0
    answer: list[str] | None = None
    """The ids that a create or a fork gave, or the words that a command printed."""
    fresh_shell: bool = False
    error: str | None = None
    message: str = ""


@dataclass
class Run:
    """All that the checker goes by."""

    quota: int
    faults: list[schedule.Fault]
    calls: list[Call] = field(default_factory=list)
    events: list[dict] = field(default_factory=list)
    endings: dict[str, str | None] = field(default_factory=dict)
    """By sandbox, what lifecycle says afterwards."""
    steps: dict[str, list[str]] = field(default_factory=dict)
    """By sandbox, the commands in its trajectory."""
    doubles: list[str] = field(default_factory=list)
    """Sandboxes that were seen with processes in two places at once."""
    leaks: list[str] = field(default_factory=list)


class Caller:
    def __init__(self, client, run, job, name, over):
        self._client, self._run, self._job, self._over = client, run, job, over
        self._rng = random.Random(f"{job} {name}")
        self._words = (f"{name}.{number}" for number in itertools.count())

    @contextlib.asynccontextmanager
    async def _noting(self, verb, subject, word=""):
        self._run.calls.append(call := Call(verb, subject, word, time.time()))
        try:
            async with asyncio.timeout(PATIENCE):
                yield call
        except TimeoutError:
            call.error, call.message = "a hang", f"no answer in {PATIENCE} s"
            raise dsec.Error(call.message) from None
        except dsec.Error as error:
            call.error, call.message = type(error).__name__, str(error)
            raise
        finally:
            call.ended = time.time()

    async def _create(self, label, count, key=None):
        options = {"job": self._job, "labels": {"request": label}}
        async with self._noting("create", label) as call:
            if key:
                made = [await self._client.create("busybox", key=key, **options)]
            else:
                made = await self._client.create_many(count, "busybox", **options)
            call.answer = [sandbox.id for sandbox in made]
        return made

    async def _command(self, sandbox, shell=None):
        """In a shell the list is a variable, which shows that processes are kept too."""
        word, nap = next(self._words), self._rng.choice([0.05, 0.3, 0.6, 1.2])
        async with self._noting("run", sandbox.id, word) as call:
            if shell:
                result = await shell.run(f'list="$list {word}"; sleep {nap}; echo $list')
            else:
                result = await sandbox.run(f"echo {word} >>/list; sleep {nap}; cat /list")
            call.fresh_shell = result.fresh_shell
            call.answer = result.stdout.split() + ([] if result.ok else [repr(result)])

    async def _stop(self, sandbox):
        with contextlib.suppress(dsec.Error):
            async with self._noting("stop", sandbox.id):
                await sandbox.stop()

    async def _use(self, sandbox, turns, *, forks=False, shells=True):
        with contextlib.suppress(dsec.Error):
            shell = await sandbox.shell() if shells and not forks and self._rng.random() < 0.4 else None
            for _ in turns:
                await self._command(sandbox, shell)
            if forks:
                async with self._noting("fork", sandbox.id) as call:
                    (child,) = await sandbox.fork()
                    call.answer = [child.id]
                await self._use(child, range(1), shells=False)
        await self._stop(sandbox)

    async def reside(self):
        while not self._over.is_set():
            with contextlib.suppress(dsec.Error):
                (sandbox,) = await self._create(next(self._words), 1)
                await self._use(sandbox, iter(self._over.is_set, True))
            await asyncio.sleep(0.1)

    async def visit(self, forks):
        """Only one caller forks: parents that all wait for a child's place in the quota would wait for ever."""
        while not self._over.is_set():
            label, way, made = next(self._words), self._rng.choice(["one", "many", "key", "key twice"]), []
            with contextlib.suppress(dsec.Error):
                for _ in range(1 + (way == "key twice")):
                    count = 3 if way == "many" and not forks else 1
                    made = await self._create(label, count, label if "key" in way else None)
            await asyncio.gather(*(self._use(one, range(self._rng.randint(1, 3)), forks=forks) for one in made))
            await asyncio.sleep(0.1)


async def _watch(hosts, run):
    """A sandbox could go elsewhere between the looks at two nodes, so it must show twice in two rounds."""

    def doubles():
        seen = [one for node in NODES for one in hosts.sandboxes(node, working=True)]
        return {one for one in seen if seen.count(one) > 1}

    while True:
        if found := doubles():
            run.doubles += found & doubles()
        await asyncio.sleep(0.25)


async def _read_back(client, run, job, since):
    """The last sandboxes of a node that was cut off may take a moment to end."""
    deadline = time.monotonic() + 30
    while await client.list_info(job=job) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    events = [event async for event in client.events(since=since)]
    batches = {event["batch"]: event["count"] for event in events if event["type"] == "admitted"}
    run.events = [event for event in events if event["batch"] in batches or "request" in event]

    async def look_up(sandbox):
        run.endings[sandbox], run.steps[sandbox] = (await client.info(sandbox)).ending, []
        with contextlib.suppress(dsec.NotFound):
            run.steps[sandbox] = [step.call async for step in client.trajectory(sandbox)]

    await asyncio.gather(*(look_up(f"{batch}-{number}") for batch, count in batches.items() for number in range(count)))


async def play(hosts, run, job, lanes):
    """Fill `run` in."""
    over, since = asyncio.Event(), time.time()
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(asyncio.create_task(_watch(hosts, run)).cancel)
        clients = [await stack.enter_async_context(hosts.client()) for _ in range(RESIDENTS + VISITORS)]
        callers = [Caller(client, run, job, f"w{number}", over) for number, client in enumerate(clients)]
        async with asyncio.TaskGroup() as group:
            for number, caller in enumerate(callers):
                group.create_task(caller.reside() if number < RESIDENTS else caller.visit(forks=number == RESIDENTS))
            await asyncio.gather(*(asyncio.to_thread(schedule.inflict, hosts, lane) for lane in lanes))
            await asyncio.sleep(1)
            over.set()
        await _read_back(clients[0], run, job, since)
