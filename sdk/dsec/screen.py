"""A full VM's display, keyboard and mouse."""

from dsec.blocking import Blocking
from dsec.channel import Channel


class AsyncScreen:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel


class Screen(Blocking[AsyncScreen]):
    pass
