import functools
import sys
from pathlib import Path

sys.modules["aiohttp"] = None  # type: ignore[assignment]  # nats-py would load it, for WebSockets

from dsec_common import service  # noqa: E402
from dsec_nodeagent.keeper.service import serve  # noqa: E402

directory = Path(sys.argv[1])
service.run(functools.partial(serve, int(directory.name), directory))
