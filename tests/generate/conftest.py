import pytest

import stolon
from stolon.generate.decoder import Decoder
from tests.helpers.language_models import tiny_folder


@pytest.fixture(scope="package")
def _compile_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module", autouse=True)
def _private_cache(_compile_cache):
    """These modules all load one model, so they share a cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOLON_CACHE_DIR", str(_compile_cache))
        yield


@pytest.fixture
def folder(tmp_path):
    return tiny_folder(tmp_path / "tiny")


@pytest.fixture
def lm(folder):
    with stolon.LanguageModel(folder, threads=1) as model:
        yield model


@pytest.fixture
def passes(monkeypatch):
    """Each forward pass as it happens: where it starts, how many tokens it has, and its logits."""
    seen, forward = [], Decoder.forward

    def recorded(self, tokens, cache):
        logits, grown = forward(self, tokens, cache)
        seen.append((grown.length - len(tokens), len(tokens), logits.copy()))
        return logits, grown

    monkeypatch.setattr(Decoder, "forward", recorded)
    return seen
