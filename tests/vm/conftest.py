import contextlib

import pytest


@pytest.fixture
def create(client):
    with contextlib.ExitStack() as stack:
        yield lambda image="python", backend="microvm", **options: stack.enter_context(
            client.create(image, backend=backend, **options)
        )
