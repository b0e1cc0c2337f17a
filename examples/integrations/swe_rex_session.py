"""SWE-ReX on dsec. A list of actions stands in for the model."""

import asyncio

from swerex.runtime.abstract import BashAction, CreateBashSessionRequest, WriteFileRequest

from dsec.integrations.swe_rex import DsecDeployment

SCRIPT = [
    BashAction(command="cd /repo"),
    BashAction(command="python -m pdb area.py", is_interactive_command=True, expect=[r"\(Pdb\) "]),
    BashAction(command="p 6 * 7", is_interactive_command=True, expect=[r"\(Pdb\) "]),
    BashAction(command="quit", is_interactive_quit=True),
    BashAction(command="sed -i 's/+/*/' area.py && python area.py"),
]


async def main() -> None:
    deployment = DsecDeployment("python", memory="512MiB")
    await deployment.start()
    try:
        await deployment.runtime.write_file(WriteFileRequest(path="/repo/area.py", content="print('area:', 6 + 7)\n"))
        await deployment.runtime.create_session(CreateBashSessionRequest())
        for action in SCRIPT:
            observation = await deployment.runtime.run_in_session(action)
            print(f"$ {action.command}\n{observation.output}")
    finally:
        await deployment.stop()


if __name__ == "__main__":
    asyncio.run(main())
