import io

import pytest

from tests.helpers.cli import assert_refused, invoke
from tests.helpers.language_models import END, TURN, greedy_tokens, tiny_folder


@pytest.fixture
def folder(tmp_path):
    return tiny_folder(tmp_path / "my modèle")


def reply_to(*turns):
    tokens = [token for role, text in turns for token in (TURN, *f"{role}\n{text}".encode(), END, 10)]
    return bytes(greedy_tokens([*tokens, TURN, *b"assistant\n"], 5)).decode()


def test_a_prompt_goes_through_the_template_unless_it_is_raw_or_there_is_none(capfd, folder):
    command, raw = ("generate", str(folder), "Hi", "--max-new-tokens", "5"), bytes(greedy_tokens("Hi", 5))
    assert invoke(capfd, *command)[:2] == (0, reply_to(("user", "Hi")) + "\n")
    assert invoke(capfd, *command, "--raw").out == raw.decode() + "\n"
    (folder / "tokenizer_config.json").unlink()
    assert invoke(capfd, *command).out == raw.decode() + "\n"
    assert_refused(invoke(capfd, *command[:2]), "no chat template")


def test_a_chat_remembers_its_turns(capfd, folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("One\r\n\nTwo"))
    turns = [("system", "Be brief."), ("user", "One")]
    second = reply_to(*turns, ("assistant", first := reply_to(*turns)), ("user", "Two"))
    outcome = invoke(capfd, "generate", str(folder), "--system", "Be brief.", "--max-new-tokens", "5")
    assert outcome[:2] == (0, f"{first}\n{second}\n")


def test_mistakes_are_named(capfd, folder):
    assert_refused(invoke(capfd, "generate", str(folder / "model.onnx"), "Hi"), "give the folder")
    assert_refused(invoke(capfd, "generate", "owner/repo", "Hi"), "hf://owner/repository")
    assert_refused(invoke(capfd, "generate", str(folder), "Hi", "--top-p", "2"), "top_p must be")
