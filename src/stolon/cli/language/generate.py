"""`stolon generate`."""

import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Annotated

import typer

import stolon
from stolon.cli.options import FileInFolder, LanguageFolder, LoadOptions, with_option_groups
from stolon.cli.terminal import note
from stolon.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    max_new_tokens: Annotated[int | None, typer.Option(help="The longest reply.")] = None
    min_new_tokens: Annotated[int | None, typer.Option(help="No end token comes before this many.")] = None
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None
    top_k: Annotated[int | None, typer.Option(help="Draw from this many tokens; 0 is all.")] = None
    top_p: Annotated[float | None, typer.Option(help="Draw from this share of the probability.")] = None
    repetition_penalty: Annotated[float | None, typer.Option(help="1 is none.")] = None
    stop: Annotated[list[str] | None, typer.Option(help="Text that ends a reply. May be repeated.")] = None
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None


@with_option_groups
def generate(
    source: LanguageFolder,
    reply: ReplyOptions,
    options: LoadOptions,
    prompt: Annotated[str | None, typer.Argument(help="Without one, each line of input is a turn.")] = None,
    file: FileInFolder = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
) -> None:
    """Stream a language model's reply to a prompt, or chat with it. Settings default to the model's own."""
    settings = asdict(reply)
    if raw and (prompt is None or system is not None):
        raise InputError("--raw needs a prompt, and takes no --system")
    messages = [] if system is None else [{"role": "system", "content": system}]
    with stolon.LanguageModel(source, file=file, **options.keywords()) as model:
        if not model.has_chat_template and (prompt is None or messages):
            raise InputError("the model has no chat template, so give it a prompt, and no --system")
        if prompt is not None and (raw or not model.has_chat_template):
            _show(model.stream(prompt, **settings))
            return
        for turn in _turns() if prompt is None else [prompt]:
            messages.append({"role": "user", "content": turn})
            messages.append({"role": "assistant", "content": _show(model.stream(messages, **settings))})


def _turns() -> Iterable[str]:
    if is_typed := sys.stdin.isatty():
        note("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        if is_typed:
            typer.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _show(pieces: Iterable[str]) -> str:
    text = ""
    for piece in pieces:
        print(piece, end="", flush=True)
        text += piece
    print(flush=True)
    return text
