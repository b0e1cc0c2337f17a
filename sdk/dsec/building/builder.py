"""Going through a Dockerfile's instructions. Only the stages that the target needs are built."""

import codecs
import contextlib
import copy
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dsec.building import copying, words
from dsec.building.context import Context, clean
from dsec.building.dockerfile import Dockerfile, Instruction, parse
from dsec.building.workshop import Workshop
from dsec.sources import local_errors, oci
from dsec.sources.first_use import REGISTRY
from dsec.sources.importer import node_platform
from dsec_schemas.errors import InvalidRequest, NotFound
from dsec_schemas.images import SOURCES, ImageConfig, ImageInfo

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SCRIPT = "/dev/shm/heredoc"
_TAIL = 2000
MAX_EXPANDED = 64 * 2**20


@dataclass
class State:
    """An image under way."""

    layers: list[str] = field(default_factory=list)
    config: ImageConfig = field(default_factory=ImageConfig)
    arguments: dict[str, str] = field(default_factory=dict)
    has_own_cmd: bool = False

    @property
    def variables(self) -> dict[str, str]:
        return self.arguments | self.config.env

    def path(self, path: str) -> str:
        return f"/{clean(posixpath.join(self.config.workdir or '/', path))}"

    def argv(self, instruction: Instruction) -> list[str]:
        shell = self.config.shell or ["/bin/sh", "-c"]
        return [*instruction.words] if instruction.is_json or not instruction.words else [*shell, *instruction.words]


@dataclass
class Builder:
    dockerfile: Dockerfile
    context: Context
    shop: Workshop
    platform: oci.Platform
    given: Mapping[str, str]
    """The caller's values for ARGs."""

    def __post_init__(self) -> None:
        self._built: dict[int, State] = {}
        self._expanded = 0
        facts = {"PLATFORM": str(self.platform), "OS": self.platform.os, "ARCH": self.platform.architecture}
        self._globals = State(arguments={side + name: facts[name] for side in ("TARGET", "BUILD") for name in facts})

    async def build(self, target: str | None) -> State:
        for instruction in self.dockerfile.arguments:
            with self.dockerfile.at(instruction.line):
                self._declare(self._globals, instruction)
        stages = self.dockerfile.stages
        number = len(stages) - 1 if target is None else self._named(target, len(stages))
        if number is None:
            names = ", ".join(stage.name for stage in stages if stage.name) or "no named stage"
            raise NotFound(f"{self.dockerfile.path} has no stage {target!r}; it has {names}")
        return await self._stage(number)

    def _named(self, name: str, before: int) -> int | None:
        stages = enumerate(self.dockerfile.stages[:before])
        return next((number for number, stage in stages if name.lower() in (stage.name, str(number))), None)

    def _expand(self, state: State, word: str) -> str:
        return self._counted(words.expand(word, state.variables, self.dockerfile.escape))

    def _counted(self, text: str) -> str:
        self._expanded += len(text)
        if self._expanded > MAX_EXPANDED:
            raise InvalidRequest(f"the Dockerfile's words expand to more than {MAX_EXPANDED:,} characters in all")
        return text

    async def _stage(self, number: int) -> State:
        if number not in self._built:
            stage = self.dockerfile.stages[number]
            with self.dockerfile.at(stage.start.line):
                platform = self._expand(self._globals, stage.start.flags.get("platform", ""))
                if platform and oci.Platform.parse(platform)[:2] != self.platform[:2]:
                    raise InvalidRequest(f"FROM --platform={platform} is not supported: nodes run {self.platform}")
                state = await self._image(self._expand(self._globals, stage.start.words[0]), number)
            self._announce(stage.start)
            for instruction in stage.instructions:
                with self.dockerfile.at(instruction.line):
                    await self._carry_out(state, instruction, number)
            self._built[number] = state
        return self._built[number]

    async def _image(self, name: str, stage: int) -> State:
        """An earlier stage, else an image of the project, else one in a registry."""
        if (earlier := self._named(name, stage)) is not None:
            state = copy.deepcopy(await self._stage(earlier))
        elif name == "scratch":
            state = State()
        elif not name or any(name.lower() == other.name for other in self.dockerfile.stages[stage + 1 :]):
            raise InvalidRequest(f"the stage {name} comes later" if name else "the image's name is empty")
        else:
            found = await self.shop.first_use.existing(name)
            if not found and name.startswith(SOURCES) and not name.startswith(REGISTRY):
                raise InvalidRequest(f"a Dockerfile cannot read {name}; add it as an image first")
            source = REGISTRY + name.removeprefix(REGISTRY)
            if not (found or self.shop.pull or (found := await self.shop.first_use.find(source))):
                raise NotFound(f"the project has no image {name}; `dsec image add {source}` imports it")
            if not found:
                self.shop.say(f"Getting {name}\n")
                found = await self.shop.first_use.image(source)
            state = State(list(found.layers), found.config.model_copy(deep=True))
        state.has_own_cmd = False
        state.config.env.setdefault("PATH", _PATH)
        return state

    def _announce(self, instruction: Instruction) -> None:
        self.shop.say(f"[line {instruction.line}] {instruction.text}\n")

    async def _carry_out(self, state: State, instruction: Instruction, stage: int) -> None:
        config, layer, origin = state.config, None, None
        if "from" in instruction.flags:
            scope = State(arguments=self._globals.arguments | state.variables)
            origin = await self._image(self._expand(scope, instruction.flags["from"]), stage)
        self._announce(instruction)
        match instruction.name:
            case "ARG":
                self._declare(state, instruction)
            case "ENV":
                values = [self._expand(state, word) for word in instruction.words]
                if any(not name or "=" in name for name in values[::2]):
                    raise InvalidRequest("a variable's name is not empty and has no '='")
                config.env.update(zip(values[::2], values[1::2], strict=True))
            case "USER":
                config.user = self._expand(state, instruction.words[0]) or None
            case "SHELL":
                config.shell = list(instruction.words)
            case "CMD":
                config.cmd, state.has_own_cmd = state.argv(instruction), True
            case "ENTRYPOINT":
                config.entrypoint, config.cmd = state.argv(instruction), config.cmd if state.has_own_cmd else []
            case "WORKDIR":
                config.workdir = state.path(self._expand(state, instruction.words[0]))
                layer = await copying.make_directory(self.shop, state.layers, config.workdir, config.user)
            case "RUN":
                layer = await self._run(state, instruction)
            case "COPY" if origin:
                layer = await copying.from_image(self.shop, state.layers, self._copy(state, instruction), origin.layers)
            case "COPY" | "ADD":
                layer = await copying.from_context(
                    self.shop, state.layers, self._copy(state, instruction), self.context
                )
        if layer:
            state.layers.append(layer)

    def _declare(self, state: State, instruction: Instruction) -> None:
        for word in instruction.words:
            name, has_default, default = word.partition("=")
            if name in self.given:
                state.arguments[name] = self.given[name]
            elif has_default:
                state.arguments[name] = self._expand(state, default)
            elif name in self._globals.arguments:
                state.arguments[name] = self._globals.arguments[name]

    def _copy(self, state: State, instruction: Instruction) -> copying.Copy:
        texts = []
        for heredoc in instruction.heredocs:
            plain = heredoc.opener.endswith(("'", '"'))
            text = heredoc.text if plain else words.expand(heredoc.text, state.variables, quotes=False)
            texts.append((heredoc.name, self._counted(text)))
        openers = {heredoc.opener for heredoc in instruction.heredocs}
        *sources, target = [self._expand(state, word) for word in instruction.words if word not in openers] or [""]
        chown, chmod, checksum = (
            self._expand(state, instruction.flags.get(flag, "")) or None for flag in ("chown", "chmod", "checksum")
        )
        into, is_add = posixpath.basename(target) in ("", ".", ".."), instruction.name == "ADD"
        return copying.Copy(sources, texts, state.path(target), into, is_add, chown, chmod, checksum)

    async def _run(self, state: State, instruction: Instruction) -> str | None:
        argv, script, heredocs = state.argv(instruction), None, instruction.heredocs
        if heredocs and instruction.words[0].strip() != heredocs[0].opener:
            argv[-1] += "".join(f"\n{heredoc.content}{heredoc.name}" for heredoc in heredocs)
        elif heredocs and heredocs[0].text.startswith("#!"):
            argv[-1], script = _SCRIPT, heredocs[0].text
        elif heredocs:
            argv[-1] = heredocs[0].text
        user, cwd = state.config.user, state.config.workdir
        network = [] if instruction.flags.get("network") == "none" else self.shop.network

        async def make() -> str:
            async with self.shop.sandbox(state.layers, user=user, cwd=cwd, network=network) as sandbox:
                if script:
                    await sandbox.files.write(_SCRIPT, script, mode=0o755)
                process = await sandbox.spawn(
                    argv, env=state.variables, stdin=b"", timeout=self.shop.timeout, merge_stderr=True
                )
                tail, decoder = "", codecs.getincrementaldecoder("utf-8")("replace")
                async with contextlib.aclosing(process.stream()) as chunks:
                    async for chunk in chunks:
                        self.shop.say(text := decoder.decode(chunk.data))
                        tail = (tail + text)[-_TAIL:]
                if tail and not tail.endswith("\n"):
                    self.shop.say("\n")
                if not (result := await process.wait()).ok:
                    raise InvalidRequest(
                        f"{instruction.text[:200]}: {self._failure(result.status, result.exit_code, tail)}"
                    )
                return await self.shop.snapshot(sandbox)

        return await self.shop.step(state.layers, ["RUN", argv, script, state.variables, user, cwd, network], make)

    def _failure(self, status: str, code: int, tail: str) -> str:
        causes = {"timeout": f"it ran past the timeout of {self.shop.timeout:g} s", "oom": "it ran out of memory"}
        offline = any(sign in tail.lower() for sign in ("resolv", "name resolution", "network is unreachable"))
        cause = causes.get(status, f"it ended with code {code}") + (
            " (RUN reaches only what --network allows)" if offline else ""
        )
        return f"{cause}\n{tail}".rstrip()


async def build_image(
    shop: Workshop, root: Path, path: Path | None, given: Mapping[str, str], target: str | None, name: str
) -> ImageInfo:
    with local_errors():
        if not (root := root.expanduser()).is_dir():
            raise InvalidRequest(f"the build context {root} is not a directory")
        usual = [root / spelling for spelling in ("Dockerfile", "dockerfile", "Containerfile")]
        path = path.expanduser() if path else next(filter(Path.exists, usual), usual[0])
        dockerfile, context = parse(path), Context(root, path)
    values = {key: str(value) for key, value in given.items()}
    try:
        state = await Builder(dockerfile, context, shop, await node_platform(shop.layers), values).build(target)
        layers = state.layers or [await shop.layers.empty(shop.holder)]
        return await shop.layers.put(shop.holder, name, layers, state.config)
    finally:
        await shop.close()
