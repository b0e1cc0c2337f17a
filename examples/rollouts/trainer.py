"""A trainer that can be killed at any moment and started again with the same arguments.

It sets each task up once, forks it, and runs a rollout in each fork: in its own process (`fast-forward`), or on the
platform (`hosted`). Each finished rollout becomes a file in OUT. `preempt.py` kills it and checks those files.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import random
import secrets
import signal
from pathlib import Path
from typing import Any

import dsec

Message = dict[str, Any]
AGENT = Path(__file__).with_name("agent.py").read_text()
GPU = asyncio.Semaphore(16)


async def model(messages: list[Message]) -> Message:
    """A stand-in for the model. It is not seeded, so it never says the same thing twice."""
    async with GPU:
        await asyncio.sleep(random.uniform(0, 0.1))
    print("sampled", flush=True)
    command = f"echo {secrets.token_hex(8)} >>/work/log; sleep {random.uniform(0, 0.1):.2f}; wc -l </work/log"
    return {"role": "assistant", "content": command}


def store(out: Path, key: str, messages: list[Message], reward: float | None, log: str) -> None:
    """Storing a rollout twice does no harm, and a kill leaves no half of one."""
    if not (path := out / f"{key.replace('/', '_')}.json").exists():
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({"key": key, "messages": messages, "reward": reward, "log": log}))
        draft.replace(path)
        print("stored", flush=True)


async def set_up(client: dsec.AsyncClient, options: argparse.Namespace, task: int) -> list[dsec.AsyncSandbox]:
    """After a restart these calls are answered from the log, and give the same forks."""
    async with client.create("python", job=options.job, key=f"task-{task}", replay=True) as parent:
        await parent.run(f"mkdir -p /work; echo task-{task} >>/work/log")
        return await parent.fork(options.forks)


async def fast_forward(client: dsec.AsyncClient, options: argparse.Namespace) -> None:
    async def rollout(sandbox: dsec.AsyncSandbox) -> None:
        async with sandbox:  # a normal end stops it; an exception or a cancellation pauses it
            messages: list[Message] = [{"role": "user", "content": "Append a line to /work/log."}]
            for turn in range(options.steps):
                reply = await sandbox.record(f"turn-{turn}", functools.partial(model, messages))
                result = await sandbox.run(reply["content"])
                messages += [reply, {"role": "user", "content": result.stdout}]
            log = (await sandbox.run("cat /work/log")).stdout
            store(options.out, str(sandbox.key), messages, log.count("a"), log)

    async def task(number: int) -> None:
        for sandbox in await set_up(client, options, number):
            group.create_task(rollout(sandbox))

    async with asyncio.TaskGroup() as group:
        for number in range(options.tasks):
            group.create_task(task(number))


async def hosted(client: dsec.AsyncClient, options: argparse.Namespace) -> None:
    async def task(number: int) -> None:
        for sandbox in await set_up(client, options, number):  # starting a rollout again changes nothing
            await client.rollouts.start(sandbox, f"python3 /agent.py {options.steps}", files={"/agent.py": AGENT})

    async with client.rollouts.attach(options.job) as trainer:
        await asyncio.gather(*map(task, range(options.tasks)))
        async for rollout in trainer.serve(lambda request: model(request.messages)):
            if rollout.ending == "finished":
                store(options.out, rollout.key, rollout.messages, rollout.reward, rollout.info)
            else:
                print(f"{rollout.key}: {rollout.ending}: {rollout.detail}", flush=True)
            await trainer.acknowledge(rollout)  # only once it is stored


WAYS = {"fast-forward": fast_forward, "hosted": hosted}


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("job")
    parser.add_argument("out", type=Path)
    parser.add_argument("--tasks", type=int, default=25)
    parser.add_argument("--forks", type=int, default=8)
    parser.add_argument("--steps", type=int, default=6)
    return parser


async def main(options: argparse.Namespace) -> None:
    options.out.mkdir(parents=True, exist_ok=True)
    async with dsec.AsyncClient() as client:
        training = asyncio.create_task(WAYS[options.way](client, options))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, training.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await training
    if training.cancelled():
        raise SystemExit(128 + signal.SIGTERM)


if __name__ == "__main__":
    asyncio.run(main(arguments().parse_args()))
