"""A full VM's display, keyboard and mouse. They need nothing of ours in the guest."""

from typing import Any, Literal

from dsec.blocking import Blocking, blocking
from dsec.channel import Channel
from dsec_schemas import operations, wire

Button = Literal["left", "middle", "right"]


class AsyncScreen:
    """Positions are pixels of a screenshot, from its top left corner."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def _do(self, kind: str, **fields: Any) -> bytes:
        return (await self._channel.run(wire.build(operations.Screen, kind=kind, **fields))).stdout_bytes

    async def screenshot(self) -> bytes:
        """A PNG."""
        return await self._do("screenshot")

    async def type(self, text: str) -> None:
        """As on a US keyboard. A newline is Enter."""
        await self._do("type", text=text)

    async def press(self, keys: str, count: int = 1) -> None:
        """A key, or several together: `"enter"`, `"ctrl+alt+f2"`."""
        await self._do("press", text=keys, count=count)

    async def key_down(self, keys: str) -> None:
        await self._do("down", text=keys)

    async def key_up(self, keys: str) -> None:
        await self._do("up", text=keys)

    async def move(self, x: int, y: int) -> None:
        await self._do("move", x=x, y=y)

    async def click(
        self, x: int | None = None, y: int | None = None, *, button: Button = "left", count: int = 1
    ) -> None:
        """There, or where the pointer is."""
        await self._do("click", x=x, y=y, button=button, count=count)

    async def mouse_down(self, x: int | None = None, y: int | None = None, *, button: Button = "left") -> None:
        await self._do("down", x=x, y=y, button=button)

    async def mouse_up(self, x: int | None = None, y: int | None = None, *, button: Button = "left") -> None:
        await self._do("up", x=x, y=y, button=button)

    async def scroll(self, count: int, x: int | None = None, y: int | None = None) -> None:
        """Turn the wheel by `count` notches: down, or up if it is negative."""
        await self._do("scroll", x=x, y=y, count=count)


class Screen(Blocking[AsyncScreen]):
    screenshot = blocking(AsyncScreen.screenshot)
    type = blocking(AsyncScreen.type)
    press = blocking(AsyncScreen.press)
    key_down = blocking(AsyncScreen.key_down)
    key_up = blocking(AsyncScreen.key_up)
    move = blocking(AsyncScreen.move)
    click = blocking(AsyncScreen.click)
    mouse_down = blocking(AsyncScreen.mouse_down)
    mouse_up = blocking(AsyncScreen.mouse_up)
    scroll = blocking(AsyncScreen.scroll)
