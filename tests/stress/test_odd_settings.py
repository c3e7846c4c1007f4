"""Every odd value in every place of a folder's JSON files. Nothing is compiled, so all can be tried."""

import json
from contextlib import suppress

import pytest

import stolon
from stolon.generate.folder import ModelFolder
from stolon.generate.settings import GenerationSettings
from stolon.generate.tokenizer import Tokenizer
from tests.helpers.folder_mutations import ODD_VALUES, sound_folder
from tests.helpers.language_models import SPECIAL, VOCABULARY
from tests.stress.mutants import Outcome, Worker


def with_each_place_odd(value):
    """Of a long table, only the first entry. Each result comes with the place that was changed."""
    yield from ((f" = {odd!r:.20}", odd) for odd in ODD_VALUES)
    if isinstance(value, dict):
        for key in list(value)[: 1 if len(value) > 20 else None]:
            yield from ((f".{key}{place}", value | {key: x}) for place, x in with_each_place_odd(value[key]))
    elif isinstance(value, list) and value:
        yield from ((f"[0]{place}", [x, *value[1:]]) for place, x in with_each_place_odd(value[0]))


def read(path):
    folder = ModelFolder(path, None)
    GenerationSettings.of(folder)
    sizes = [folder.decoding().context_length, *folder.windows().values()]
    assert all(type(size) is int and 0 < size < 2**63 for size in sizes), sizes
    tokenizer = Tokenizer(folder)
    tokenizer.decode(tokenizer.encode("Hi!", VOCABULARY))


def try_all(path, name):
    read(path)
    faults = []
    for place, document in with_each_place_odd(json.loads((path / name).read_text())):
        (path / name).write_text(json.dumps(document))
        try:
            with suppress(stolon.StolonError):
                read(path)
        except Exception as error:
            faults.append(f"{place}: {error!r:.100}")
    return Outcome("foreign error" if faults else "ran", "\n".join(faults))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["config", "genai_config", "generation_config", "tokenizer_config", "tokenizer"]
)
def test_an_odd_setting_is_taken_or_refused(name):
    with Worker(try_all) as worker:
        outcome = worker(sound_folder("paged")._replace(feeds=f"{name}.json"))
    assert outcome.kind == "ran", outcome.detail


def test_a_tokenizer_that_fails_on_a_text_is_named(tmp_path):
    pieces = {"type": "Unigram", "vocab": [["H", -1.0], [SPECIAL[0], -1.0]], "unk_id": None}
    definition = {"version": "1.0", "model": pieces, "added_tokens": []}
    (sound_folder("paged").write(tmp_path) / "tokenizer.json").write_text(json.dumps(definition))
    tokenizer = Tokenizer(ModelFolder(tmp_path, None))
    with pytest.raises(stolon.ModelError, match=r"tokenizer\.json"):
        tokenizer.encode("Ho", VOCABULARY)
