"""Chat templates. They come with a downloaded model, so they run in Jinja2's sandbox."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from stolon.core.errors import InputError, ModelError

MOST_SECONDS = 5  # for one conversation
MOST_REPEATED = 1 << 20  # the items or bits that `*` or `**` may make
_DEADLINE = "the deadline"  # no template can spell this name


class ChatTemplate:
    """It has the settings, filters and functions that Transformers gives a template."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        sandbox.filters["_in_time"] = _in_time
        sandbox.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_strftime_now)
        try:
            tree = sandbox.parse(source)
            for loop in list(tree.find_all(jinja2.nodes.For)):
                loop.iter = jinja2.nodes.Filter(loop.iter, "_in_time", [], [], None, None, lineno=loop.lineno)
            self._template = sandbox.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"line {error.lineno} of the chat template is not valid: {error}") from error
        except Exception as error:  # Python's compiler has limits of its own, such as on nesting
            raise ModelError(f"the chat template cannot be compiled: {error}") from error

    def render(self, messages: Sequence[Any], is_finished: bool = False) -> str:
        """The conversation and, unless it `is_finished`, the start of the assistant's next turn."""
        for index, message in enumerate(messages):
            fields = message if isinstance(message, Mapping) else {}
            if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
                raise InputError(f"message {index} should be a dict with text for 'role' and 'content'")
        try:
            return self._template.render(
                {_DEADLINE: time.perf_counter() + MOST_SECONDS},
                messages=list(map(dict, messages)),
                add_generation_prompt=not is_finished,
                tools=None,
                documents=None,
            )
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(f"the chat template does what its sandbox forbids: {error}") from error
        except Exception as error:  # a template is a program, and may fail in any way
            cause = str(error) or repr(error)
            raise InputError(f"the chat template does not take these messages: {cause}") from error


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja2's own lets a template compute for ever."""

    intercepted_binops = frozenset(("*", "**"))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time(context)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and isinstance(right, int):
            size = left.bit_length() * right
        elif isinstance(left, int) and isinstance(right, int):
            size = left.bit_length() + right.bit_length()
        else:
            items, count = (right, left) if isinstance(left, int) else (left, right)
            size = len(items) * count if isinstance(items, Sequence) and isinstance(count, int) else 0
        if size > MOST_REPEATED:
            raise jinja2.exceptions.SecurityError(f"the result of {operator} would be too large")
        return super().call_binop(context, operator, left, right)


@jinja2.pass_context
def _in_time(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time(context)
        yield item


def _check_time(context: Context) -> None:
    if time.perf_counter() > context[_DEADLINE]:
        raise jinja2.exceptions.SecurityError(f"it has run for more than {MOST_SECONDS} s")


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
