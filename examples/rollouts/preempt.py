"""Run `trainer.py`, kill it again and again, and check that every recorded step ran exactly once.

python examples/rollouts/preempt.py fast-forward
python examples/rollouts/preempt.py hosted
"""

import argparse
import asyncio
import contextlib
import json
import random
import secrets
import signal
import sys
import tempfile
import time
from pathlib import Path

import dsec

TRAINER = Path(__file__).with_name("trainer.py")


async def attempt(arguments: list[str], kill: signal.Signals | None, samples: int) -> int:
    """Run the trainer once. `kill` comes after a random time, or sooner, after so many samples."""
    trainer = await asyncio.create_subprocess_exec(sys.executable, TRAINER, *arguments, stdout=asyncio.subprocess.PIPE)
    assert trainer.stdout
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(random.uniform(0.3, 8) if kill else None):
            async for line in trainer.stdout:
                if line != b"sampled\n":
                    print(line.decode(), end="")
                elif kill and (samples := samples - 1) <= 0:
                    break
    if kill and trainer.returncode is None:
        trainer.send_signal(kill)
    await trainer.communicate()
    return await trainer.wait()


def faults(out: Path, options: argparse.Namespace) -> list[str]:
    """A rollout's file must hold its task's line, and then one line for each recorded reply, in order."""
    rollouts = [json.loads(path.read_text()) for path in out.glob("*.json")]
    found = [] if len(rollouts) == options.tasks * options.forks else [f"only {len(rollouts)} rollouts finished"]
    for rollout in rollouts:
        said = [message["content"].split()[1] for message in rollout["messages"] if message["role"] == "assistant"]
        if len(said) != options.steps or (rollout["log"] or "").split() != [rollout["key"].split("/")[0], *said]:
            found.append(f"{rollout['key']}: the model said {said}, but the file has {rollout['log']!r}")
    return found


async def preempt(options: argparse.Namespace, job: str, out: Path) -> None:
    arguments = [
        options.way,
        job,
        str(out),
        *(f"--{name}={vars(options)[name]}" for name in ("tasks", "forks", "steps")),
    ]
    share = max(1, options.tasks * options.forks * options.steps // (options.kills + 1))
    kills = [(signal.SIGKILL, signal.SIGTERM)[number % 2] for number in range(options.kills)]
    random.shuffle(kills)
    for kill in kills:
        began = time.monotonic()
        if (code := await attempt(arguments, kill, random.randint(1, share))) not in (-kill, 128 + kill):
            sys.exit(f"the trainer exited with {code} before {kill.name} could end it")
        print(f"{kill.name} after {time.monotonic() - began:.1f} s; {len(list(out.glob('*.json')))} rollouts stored")
    if code := await attempt(arguments, None, 0):
        sys.exit(f"the trainer exited with {code}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("way", choices=["fast-forward", "hosted"])
    for name, default in {"tasks": 25, "forks": 8, "steps": 6, "kills": 12}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, job = parser.parse_args(), f"example-{secrets.token_hex(4)}"
    with dsec.Client() as client, tempfile.TemporaryDirectory() as out:
        client.create("python").stop()  # the image is built on first use
        try:
            asyncio.run(preempt(options, job, Path(out)))
            problems = faults(Path(out), options) + [f"{info.key} is left over" for info in client.list_info(job=job)]
        finally:
            client.job(job).stop()
    if problems:
        sys.exit("\n".join(problems))
    count = options.tasks * options.forks
    print(f"{count} rollouts finished through {options.kills} kills; all {count * options.steps:,} steps ran once.")


if __name__ == "__main__":
    main()
