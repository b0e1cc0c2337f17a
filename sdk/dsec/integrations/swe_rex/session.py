"""A bash session. Ordinary commands go to a lasting shell, which knows exactly where each one ends.

An interactive program needs a terminal. It gets one, with a copy of the shell's state, and is then sent every
command until it ends.
"""

import asyncio
import codecs
import contextlib
import re

from swerex import exceptions
from swerex.runtime import abstract as rex

from dsec.process import AsyncProcess, AsyncShell
from dsec.sandbox import AsyncSandbox
from dsec_schemas.errors import NotFound
from dsec_schemas.operations import MAX_OUTPUT

PROMPT = "SHELLPS1PREFIX"
"""What SWE-ReX reports as matched once the shell is back."""

_STATE = r"""export -p; declare -f; alias; printf 'cd %q\n' "$PWD" """
_ESCAPES = re.compile(r"\x1b[@-_][0-?]*[ -/]*[@-~]")
_HAS_CODE = re.compile(r"^[ \t]*[^#\s]", re.MULTILINE)
_LONGEST_MATCH = 4096
_STARTUP_TIMEOUT = 60


def text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _plain(output: str) -> str:
    return _ESCAPES.sub("", output).replace("\r\n", "\n")


def check(request: rex.BashAction | rex.Command, code: int | None, output: str) -> None:
    if code:
        cause = f"Command {request.command!r} failed with exit code {code}. Here is the output:\n{output!r}"
        raise exceptions.NonZeroExitCodeError(f"{request.error_msg}: {cause}" if request.error_msg else cause)


def _timed_out(seconds: float | None, command: str) -> Exception:
    error: Exception = exceptions.CommandTimeoutError(
        f"timeout after {seconds} seconds while running command {command!r}"
    )
    return error


class Program:
    """One that runs on a terminal."""

    def __init__(self, process: AsyncProcess) -> None:
        self.process, self._unread = process, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    async def send(self, keys: str) -> None:
        with contextlib.suppress(NotFound):  # it has ended, as `expect` will say
            await self.process.write(keys)

    async def expect(self, patterns: list[str], timeout: float | None) -> tuple[str, str]:
        """The output before the earliest match, and the pattern; or all of it and `PROMPT`, if the program ends."""
        wanted, start = [re.compile(pattern, re.DOTALL) for pattern in patterns], 0
        async with asyncio.timeout(timeout), contextlib.aclosing(self.process.stream()) as chunks:
            while not (matches := [match for one in wanted if (match := one.search(self._unread, start))]):
                if not (chunk := await anext(chunks, None)):
                    output, self._unread = self._unread, ""
                    return _plain(output), PROMPT
                self._unread = self._unread[-MAX_OUTPUT:]
                start = max(0, len(self._unread) - _LONGEST_MATCH)
                self._unread += self._decoder.decode(chunk.data)
        first = min(matches, key=re.Match.start)
        output, self._unread = self._unread[: first.start()], self._unread[first.end() :]
        return _plain(output), first.re.pattern


class Session:
    def __init__(self, sandbox: AsyncSandbox, shell: AsyncShell) -> None:
        self._sandbox, self._shell = sandbox, shell
        self._program: Program | None = None

    async def start(self, request: rex.CreateBashSessionRequest) -> str:
        """Like any interactive bash it reads ~/.bashrc, where SWE-bench's images activate their environment."""
        script = "\n".join(["[ ! -f ~/.bashrc ] || . ~/.bashrc", *(f". {path}" for path in request.startup_source)])
        timeout = max(request.startup_timeout, _STARTUP_TIMEOUT)
        result = await self._shell.run(script, timeout=timeout, merge_stderr=True)
        if result.status == "timeout":
            raise _timed_out(timeout, script)
        return _plain(text(result.stdout_bytes))

    async def run(self, action: rex.Action) -> rex.BashObservation:
        if isinstance(action, rex.BashInterruptAction):
            return await self._interrupt(action)
        interactive = action.is_interactive_command or action.is_interactive_quit
        if interactive or action.expect or self._program:
            output, matched, code = await self._on_terminal(action)
        else:
            (output, code), matched = await self._in_shell(action), PROMPT
        if interactive:
            output = output.lstrip().removeprefix(action.command).strip()
            return rex.BashObservation(output=output, exit_code=0, expect_string=matched)
        if action.check == "raise":
            check(action, code, output)
        return rex.BashObservation(
            output=output, exit_code=None if action.check == "ignore" else code, expect_string=matched
        )

    async def _in_shell(self, action: rex.BashAction) -> tuple[str, int | None]:
        """No part of a command with a syntax error may run. Braces have the shell read it all first, at no cost."""
        command = action.command
        script = f"{{ {command}\n\n}}" if "\n" in command and _HAS_CODE.search(command) else command
        result = await self._shell.run(script, timeout=action.timeout, merge_stderr=True)
        if result.status == "timeout":
            raise _timed_out(action.timeout, command)
        if result.exit_code == 2:
            parsed = await self._sandbox.run(["bash", "-O", "extglob", "-n"], stdin=script)
            if parsed.exit_code == 2:
                raise exceptions.BashIncorrectSyntaxError(
                    f"Error (exit code 2) while checking bash command \n{command!r}\n---- Stderr ----\n{parsed.stderr}",
                    extra_info={"bash_stdout": parsed.stdout, "bash_stderr": parsed.stderr},
                )
        return _plain(text(result.stdout_bytes)), result.exit_code

    async def _on_terminal(self, action: rex.BashAction) -> tuple[str, str, int | None]:
        if self._program:
            await self._program.send(f"{action.command}\n")
        else:
            state = (await self._shell.run(_STATE)).stdout
            script = f"shopt -s expand_aliases extglob\n{state}\nstty -echo 2>/dev/null\n{action.command}"
            self._program = Program(await self._sandbox.spawn(script, pty=True))
        program = self._program
        try:
            output, matched = await program.expect(action.expect, action.timeout)
        except TimeoutError:
            raise _timed_out(action.timeout, action.command) from None
        if matched != PROMPT:
            return output, matched, None
        self._program = None
        return output, matched, program.process.exit_code

    async def _interrupt(self, action: rex.BashInterruptAction) -> rex.BashObservation:
        """Only a program on the terminal can still be running: a timeout has ended any other."""
        output, matched = "", PROMPT
        if program := self._program:
            for _ in range(action.n_retry):
                await program.send("\x03")
                with contextlib.suppress(TimeoutError):
                    output, matched = await program.expect(action.expect, action.timeout)
                    break
            else:
                await program.process.kill()
                output, matched = await program.expect([], None)
            if matched == PROMPT:
                self._program = None
        return rex.BashObservation(output=output.strip(), exit_code=0, expect_string=matched)

    async def close(self) -> None:
        if self._program:
            with contextlib.suppress(NotFound):
                await self._program.process.kill()
        await self._shell.close()
