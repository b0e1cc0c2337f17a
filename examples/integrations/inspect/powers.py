"""An Inspect task on dsec, which finds the compose.yaml beside it.

python examples/integrations/inspect/powers.py                    # with a scripted stand-in for the model
inspect eval examples/integrations/inspect/powers.py --model M    # with a real one
"""

from typing import Any

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

QUESTION = "Raise each number in numbers.txt to the power in $POWER. What is their sum?"


@inspect_ai.task  # type: ignore[untyped-decorator]
def powers() -> inspect_ai.Task:
    samples = [
        Sample(QUESTION, target=str(sum(n**power for n in range(1, 101))), metadata={"power": power})
        for power in (1, 2, 3)
    ]
    return inspect_ai.Task(samples, solver=[use_tools(bash(timeout=60)), generate()], scorer=includes(), sandbox="dsec")


def scripted(messages: list[Any], *_: object) -> ModelOutput:
    """Runs one command, and answers with what it printed."""
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("scripted", messages[-1].text)
    else:
        command = """python -c "print(sum(int(n) ** $POWER for n in open('numbers.txt')))" """
        output = ModelOutput.for_tool_call("scripted", "bash", {"command": command})
    output.usage = ModelUsage()  # or Inspect downloads a tokenizer to count
    return output


if __name__ == "__main__":
    (log,) = inspect_ai.eval(f"{__file__}@powers", model=get_model("mockllm/model", custom_outputs=scripted))
    print("accuracy:", log.results.scores[0].metrics["accuracy"].value)
