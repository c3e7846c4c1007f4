import warnings
from collections import namedtuple

import pytest

import stolon
from stolon.generate.copying_decoder import CopyingDecoder
from stolon.generate.paged_decoder import PagedDecoder
from tests.helpers.language_models import decoder_text, save_decoder, tiny_folder

Pass = namedtuple("Pass", "parts logits")


@pytest.fixture(scope="package")
def _compile_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module", autouse=True)
def _private_cache(_compile_cache):
    """These modules all load one model, so they share a cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOLON_CACHE_DIR", str(_compile_cache))
        yield


@pytest.fixture(autouse=True)
def _quiet_about_copying():
    warnings.filterwarnings("ignore", ".* serves one request at a time")  # pytest restores the filters


@pytest.fixture
def folder(tmp_path, request):
    folder = tiny_folder(tmp_path / "tiny")
    if getattr(request, "param", "") == "copying":
        save_decoder(folder / "model.onnx", decoder_text(pageable=False))
    return folder


@pytest.fixture
def lm(folder):
    with stolon.LanguageModel(folder, threads=1) as model:
        yield model


@pytest.fixture
def passes(monkeypatch):
    """Each forward pass as it happens: where each request's tokens start and their number, and the logits."""
    seen = []
    for decoder in (PagedDecoder, CopyingDecoder):

        def recorded(self, extensions, forward=decoder.forward):
            parts = [(len(x.cache.tokens), len(x.tokens)) for x in extensions]
            logits = forward(self, extensions)
            seen.append(Pass(parts, [row.copy() for row in logits]))
            return logits

        monkeypatch.setattr(decoder, "forward", recorded)
    return seen
