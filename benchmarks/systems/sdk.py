"""dsec with its defaults: through the sync SDK, the async SDK and the command line."""

import subprocess
import sys
from dataclasses import dataclass

import dsec
from benchmarks.systems import expect

CLI = [sys.executable, "-m", "dsec.cli"]
ASYNC, COMMAND_LINE = "dsec, async SDK", "dsec, CLI"


@dataclass
class Sandbox:
    sandbox: dsec.Sandbox

    def run(self, command: str) -> bytes:
        result = self.sandbox.run(command)
        expect(result.exit_code, 0)
        return result.stdout_bytes

    def stream(self, command: str) -> int:
        return sum(len(chunk.data) for chunk in self.sandbox.spawn(command).stream())

    def write(self, path: str, data: bytes) -> None:
        self.sandbox.files.write(path, data)

    def read(self, path: str) -> bytes:
        return self.sandbox.files.read(path)

    def stop(self) -> None:
        self.sandbox.stop()


@dataclass
class Dsec:
    client: dsec.Client
    env: dict[str, str]
    """What points a program at this cluster."""
    name: str = "dsec"

    def create(self, *layers: str) -> Sandbox:
        return Sandbox(self.client.create("python", layers=layers))

    def async_client(self) -> dsec.AsyncClient:
        return dsec.AsyncClient(self.env["DSEC_URL"], self.env["DSEC_TOKEN"])

    def cli(self, *arguments: str) -> bytes:
        return subprocess.check_output([*CLI, *arguments], env=self.env, stdin=subprocess.DEVNULL)
