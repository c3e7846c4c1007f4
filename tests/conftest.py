import os

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
from support import run_compiled, run_interpreter


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOLON_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=[run_interpreter, run_compiled], ids=["interpreted", "compiled"])
def run(request):
    """`run(model, feeds)` gives a model's outputs in order."""
    return request.param
