import json
import random
from itertools import pairwise

import pytest

from stolon.generate.folder import ModelFolder
from stolon.generate.text_stream import TextStream
from stolon.generate.tokenizer import Tokenizer


def pieces_of(decode, prompt, tokens, stops=()):
    stream, pieces = TextStream(decode, prompt, stops), []
    for count, token in enumerate(tokens, 1):
        pieces.append(stream.add([token], is_last=count == len(tokens)))
        if stream.has_stopped:
            break
    return pieces


def test_any_cutting_of_a_text_gives_whole_characters_up_to_the_stop():
    draw = random.Random(0)
    for _ in range(500):
        text, stop = ("".join(draw.choices("aab é日🙂", k=draw.randint(1, most))) for most in (20, 3))
        data = text.encode()
        cuts = sorted({0, len(data), *draw.choices(range(len(data)), k=len(data))})
        tokens = [data[start:end] for start, end in pairwise(cuts)]
        pieces = pieces_of(lambda x: b"".join(x).decode(errors="replace"), [b"\xc3", b"\xa9"], tokens, [stop])
        assert "".join(pieces) == text.partition(stop)[0]


def test_text_is_held_back_no_longer_than_it_must_be():
    assert pieces_of("".join, ["x"], list("a<b<e<en"), ["<end>"]) == ["a", "", "<b", "", "", "<e", "", "<en"]


@pytest.mark.parametrize(
    ("prompt", "tokens", "pieces"),
    [
        ([256], [257, 258, 257], [" world", "", " world"]),
        ([256, *"🙂".encode()], [*"é".encode(), 257], ["", "é", " world"]),
    ],
)
def test_a_sentencepiece_tokenizer_keeps_its_spaces_and_its_bytes(folder, prompt, tokens, pieces):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁Hello": 256, "▁world": 257}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition |= {
        "added_tokens": [definition["added_tokens"][0] | {"id": 258}],
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    tokenizer = Tokenizer(ModelFolder(folder, None))
    assert pieces_of(tokenizer.decode, prompt, tokens) == pieces
    assert tokenizer.special_tokens_among(["<|end|>", "▁world", "other"]) == {258}
