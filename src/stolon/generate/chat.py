"""Chat templates. They come with a downloaded model, so they run in Jinja2's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stolon.core.errors import InputError, ModelError


class ChatTemplate:
    """It has the settings, filters and functions that Transformers gives a template."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        sandbox.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_strftime_now)
        try:
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"line {error.lineno} of the chat template is not valid: {error}") from error

    def render(self, messages: Sequence[Any], is_finished: bool = False) -> str:
        """The conversation and, unless it `is_finished`, the start of the assistant's next turn."""
        for index, message in enumerate(messages):
            fields = message if isinstance(message, Mapping) else {}
            if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
                raise InputError(f"message {index} should be a dict with text for 'role' and 'content'")
        try:
            return self._template.render(
                messages=list(map(dict, messages)),
                add_generation_prompt=not is_finished,
                tools=None,
                documents=None,
            )
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(f"the chat template does what its sandbox forbids: {error}") from error
        except Exception as error:  # a template is a program, and may fail in any way
            raise InputError(f"the chat template does not take these messages: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
