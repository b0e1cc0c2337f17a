"""The contract suite: what every stateful backend must do. A new backend adds its name to BACKENDS."""

import contextlib

import pytest

BACKENDS = ["container"]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def create(client, backend):
    with contextlib.ExitStack() as stack:
        yield lambda image="python", **options: stack.enter_context(client.create(image, backend=backend, **options))


@pytest.fixture
def sb(create):
    return create()
