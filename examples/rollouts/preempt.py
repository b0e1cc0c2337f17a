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


async def attempt(arguments: list[str], kill: signal.Signals, seconds: float | None, work: int, steps: int) -> int:
    """Run the trainer until `seconds` have passed or it has done so much `work`: a sample is 1, a rollout `steps`."""
    trainer = await asyncio.create_subprocess_exec(sys.executable, TRAINER, *arguments, stdout=asyncio.subprocess.PIPE)
    assert trainer.stdout
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while work > 0:
                if not (line := (await trainer.stdout.readline()).decode()):
                    return await trainer.wait()
                if line in ("sampled\n", "stored\n"):
                    work -= steps if line == "stored\n" else 1
                else:
                    print(line, end="")
    with contextlib.suppress(ProcessLookupError):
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


async def preempt(options: argparse.Namespace, job: str, out: Path) -> int:
    """Returns the number of kills. The first ones come soon enough for all to fit; later ones go on to the end."""
    sizes = [f"--{name}={vars(options)[name]}" for name in ("tasks", "forks", "steps")]
    samples, kills = options.tasks * options.forks * options.steps, 0
    while True:
        early, kill, began = kills < options.kills, (signal.SIGKILL, signal.SIGTERM)[kills % 2], time.monotonic()
        seconds = random.uniform(0.3, 8) if early else None
        work = random.randint(1, max(1, samples // (options.kills + 1)) if early else samples)
        if not (code := await attempt([options.way, job, str(out), *sizes], kill, seconds, work, options.steps)):
            return kills
        if code not in (-kill, 128 + kill):
            sys.exit(f"the trainer exited with {code}")
        kills += 1
        print(f"{kill.name} after {time.monotonic() - began:.1f} s; {len(list(out.glob('*.json')))} rollouts stored")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("way", choices=["fast-forward", "hosted"])
    for name, default in {"tasks": 25, "forks": 8, "steps": 6, "kills": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options, job = parser.parse_args(), f"example-{secrets.token_hex(4)}"
    with dsec.Client() as client, tempfile.TemporaryDirectory() as out:
        client.create("python").stop()  # the image is built on first use
        try:
            kills = asyncio.run(preempt(options, job, Path(out)))
            problems = faults(Path(out), options) + [f"{info.key} is left over" for info in client.list_info(job=job)]
        finally:
            client.job(job).stop()
    if problems:
        sys.exit("\n".join(problems))
    count = options.tasks * options.forks
    print(f"{count} rollouts finished through {kills} kills; all {count * options.steps:,} steps ran once.")


if __name__ == "__main__":
    main()
