"""The bodies of OpenAI's requests, and the prompts and settings that they ask for."""

from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from stolon.serve.errors import ApiError

_Values = Mapping[str, tuple[object, ...]]


class _Object(BaseModel, strict=True, extra="forbid", allow_inf_nan=False):
    """A null is the same as no value, and an unknown name is refused."""

    ignored: ClassVar[tuple[str, ...]] = ()  # these cannot change a reply
    defaults_only: ClassVar[_Values] = {}  # these are unsupported, but for values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: object) -> object:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        return {
            name: value
            for name, value in given.items()
            if name not in cls.ignored and value not in (None, *cls.defaults_only.get(name, ()))
        }


class _StreamOptions(_Object):
    defaults_only: ClassVar[_Values] = {"include_obfuscation": (False,)}

    include_usage: bool = False


class _JsonSchema(_Object):
    ignored = "name", "description", "strict"

    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type 'json_schema' needs the field json_schema, and no other type takes it")
        return self

    def required_schema(self) -> dict[str, Any] | None:
        return (
            None if self.type == "text" else (self.json_schema or _JsonSchema.model_validate({})).definition
        )


class Parameters(_Object):
    """What both endpoints take."""

    ignored = "user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"
    defaults_only: ClassVar[_Values] = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
    }

    model: str | None = None
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[list[str] | None, BeforeValidator(lambda x: [x] if isinstance(x, str) else x)] = None
    # OpenAI lacks these, and other servers give them these names.
    min_tokens: int | None = Field(None, ge=0)
    top_k: int | None = None
    repetition_penalty: float | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False))
        except ValidationError as errors:
            error = errors.errors()[0]
            name = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in error["loc"])[1:]
            if error["type"] == "extra_forbidden":
                raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter") from None
            cause = error["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{name or 'the body'}: {cause}", name or None) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None

    @property
    def streams_usage(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def settings(self, choice: int) -> dict[str, Any]:
        """The keywords of `LanguageModel.submit` for one of a prompt's `n` replies."""
        settings = {
            "max_new_tokens": self.max_tokens,
            "min_new_tokens": self.min_tokens,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "repetition_penalty": self.repetition_penalty,
            "stop": self.stop,
            "seed": None if self.seed is None else self.seed + choice,
            "json_schema": self.response_format.required_schema() if self.response_format else None,
        }
        return {name: value for name, value in settings.items() if value is not None}


class TextParameters(Parameters):
    defaults_only: ClassVar[_Values] = {
        **Parameters.defaults_only,
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
    }

    prompt: list[Any]
    max_tokens: int | None = Field(16, ge=1)  # OpenAI's default

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, given: object) -> object:
        def is_prompt(x: object) -> bool:
            return isinstance(x, str) or (isinstance(x, list) and all(type(token) is int for token in x))

        if is_prompt(given):
            return [given]
        if isinstance(given, list) and all(map(is_prompt, given)):
            return given
        raise ValueError("must be text, a list of token ids, or a list of either")

    def prompts(self) -> list[Any]:
        return self.prompt


class _TextPart(_Object):
    type: Literal["text"]
    text: str


class _Message(_Object):
    ignored = ("parsed",)  # a client may send a reply back as it holds it
    defaults_only: ClassVar[_Values] = {"annotations": ([],), "tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[_TextPart]
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, given: object) -> object:
        return [{"type": "text", "text": given}] if isinstance(given, str) else given

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        message = {"role": role, "content": "\n".join(part.text for part in self.content)}
        return message | ({"name": self.name} if self.name else {})


class ChatParameters(Parameters):
    defaults_only: ClassVar[_Values] = {
        **Parameters.defaults_only,
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }

    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _keep_both_limits(self) -> Self:
        self.max_tokens = min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)
        return self

    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]
