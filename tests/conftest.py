import os
import signal
from collections import Counter
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# So that the programs that tests start can import the helpers too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parents[1])])
)

import pytest

import stolon
from stolon.distributed.transport.choice import link_type

pytest.register_assert_rewrite("tests.helpers")  # before any of them is imported

from tests.helpers.models import run_compiled, run_interpreter  # noqa: E402

# A shell's background job starts with Ctrl-C ignored, and the tests that press it would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

# It shares no factor with the usual lengths of parameter lists, so the quick cases vary in each parameter.
SWEEP_STRIDE = 5


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Marks most cases of each sweep as slow. Those on the interpreter cost little, and all stay."""
    seen = Counter()
    for item in items:
        if item.get_closest_marker("sweep") and item.callspec.params.get("run") is not run_interpreter:
            if seen[item.function] % SWEEP_STRIDE:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


@pytest.fixture(scope="module", autouse=True)
def _private_cache(tmp_path_factory):
    """One for each module, since every store looks at all the files in a cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOLON_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=[run_interpreter, run_compiled], ids=["interpreted", "compiled"])
def run(request):
    """`run(model, feeds)` gives a model's outputs in order."""
    return request.param


@pytest.fixture(params=["opencl", "cuda"])
def gpu(request):
    """The name of each kind of GPU."""
    return _required(request.param)


@pytest.fixture(params=["cpu", "opencl", "cuda"])
def device(request):
    return _required(request.param)


@pytest.fixture
def opencl():
    return _required("opencl")


@pytest.fixture
def rdma(monkeypatch):
    """The guest that has the device is emulated, so it gets time, and a cache that its host has filled."""
    for name in ("START_SECONDS", "STALL_SECONDS"):
        monkeypatch.setattr(f"stolon.distributed.worker_group.{name}", 600)
    if filled := os.environ.get("STOLON_FILLED_CACHE"):
        monkeypatch.setenv("STOLON_CACHE_DIR", filled)
    return _required("rdma", lambda name: link_type(name, is_local=True).check())


def _required(kind, find=stolon.device):
    """A device that is absent skips the test, or fails it under STOLON_REQUIRE_<KIND>=1."""
    try:
        find(kind)
    except stolon.DeviceError as error:
        (pytest.fail if os.environ.get(f"STOLON_REQUIRE_{kind.upper()}") else pytest.skip)(str(error))
    return kind
