"""One episode, unchanged on a container, a microVM and a full VM. It needs a cluster: `dsec up --detach`.

python examples/any_backend.py [BACKEND ...]
"""

import sys
from typing import get_args

import dsec
from dsec_schemas.sandboxes import Backend

BACKENDS: list[Backend] = [name for name in get_args(Backend) if name not in ("fncall", "simulated")]
BUGGY = "def add(a, b):\n    return a - b\n"
TEST = "python -Bc 'import calc; assert calc.add(2, 3) == 5'"


def episode(client: dsec.Client, backend: Backend) -> str:
    image = f"any-backend:{backend}"
    with client.create("python", backend=backend, cwd="/work") as sb:
        sb.files.write("calc.py", BUGGY)
        sb.baseline()
        before = sb.run(TEST)

        shell = sb.shell()
        shell.run("module=calc")
        sb.pause()  # as if the trainer were preempted; the next call resumes it
        kept = shell.run("sed -i 's/a - b/a + b/' $module.py; printf $module").stdout

        after = sb.run(TEST)
        changed = " ".join(change.path for change in sb.diff())
        sb.snapshot(image)
    with client.create(image, backend=backend, cwd="/work") as again:
        answer = again.run(["python", "-c", "import calc; print(calc.add(2, 3), end='')"]).stdout
    client.images.remove(image)
    first, second = ("passed" if result.ok else "failed" for result in (before, after))
    return f"tests {first}, then {second}; shell kept {kept!r}; changed {changed}; the snapshot says {answer}"


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(BACKENDS):
        sys.exit(f"{unknown.pop()!r} is not one of {', '.join(BACKENDS)}")
    with dsec.Client() as client:
        for backend in BACKENDS:
            if backend in (sys.argv[1:] or BACKENDS):
                print(f"{backend}: {episode(client, backend)}", flush=True)


if __name__ == "__main__":
    main()
