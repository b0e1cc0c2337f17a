"""mini-swe-agent's SWE-bench runner on two small tasks, each with its own image. It writes to the current directory.

A script stands in for the model. For a real run, see docs/integrations.md.
"""

import json
import subprocess
import sys
from pathlib import Path

import dsec

COMMANDS = ["sed -i 's/ - / + /' *.py", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff"]
COMMIT = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm start"


def make_task(client: dsec.Client, name: str) -> dict[str, str]:
    with client.create("python", cwd="/testbed") as sandbox:
        sandbox.files.write(f"{name}.py", f"def {name}(a, b):\n    return a - b\n")
        sandbox.run(COMMIT)
        image = sandbox.snapshot(f"mini-example:{name}").name
    return {"instance_id": name, "image_name": image, "problem_statement": f"{name}() should add."}


def main() -> None:
    with dsec.Client() as client:
        tasks = [make_task(client, name) for name in ("add", "total")]
    Path("tasks").mkdir(exist_ok=True)
    Path("tasks/test.jsonl").write_text("".join(f"{json.dumps(task)}\n" for task in tasks))

    turns = [{"role": "assistant", "content": "", "extra": {"actions": [{"command": line}]}} for line in COMMANDS]
    model = ["--model", "scripted", "--model-class", "deterministic", "-c", f"model.outputs={json.dumps(turns)}"]
    batch = ["--subset", "tasks", "--split", "test", "--workers", "2", "--output", "results", "-c", "swebench.yaml"]
    subprocess.run([sys.executable, "-m", "dsec.integrations.mini_swe_agent", *batch, *model], check=True)

    for prediction in json.loads(Path("results/preds.json").read_text()).values():
        print(prediction["model_patch"])


if __name__ == "__main__":
    main()
