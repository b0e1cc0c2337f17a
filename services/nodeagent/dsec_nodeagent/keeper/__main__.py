import functools
import sys
from pathlib import Path

from dsec_schemas.importing import without_aiohttp

with without_aiohttp():
    from dsec_common import service
    from dsec_nodeagent.keeper.service import serve

directory = Path(sys.argv[1])
service.run(functools.partial(serve, int(directory.name), directory))
