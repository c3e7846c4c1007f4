from contextlib import ExitStack

import pytest

from stolon.distributed.transport.choice import link_type
from tests.helpers.edges import Job


@pytest.fixture
def job(request):
    """On Unix sockets or TCP alone, or with links of shared memory or RDMA."""
    kind = getattr(request, "param", "ipc")
    transport = request.getfixturevalue("rdma") if kind == "rdma" else "socket"
    with ExitStack() as stack:
        yield Job(stack, kind == "tcp", link_type(transport, is_local=kind == "shared"))
