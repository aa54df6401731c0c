"""Runs a chat template in Jinja2's sandbox, with the variables, filters and functions that Transformers gives it."""

import datetime
import json
import re
from typing import Any, NoReturn

import jinja2
import jinja2.exceptions
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils

from tlcoord._helpers.channel import Missing, Refusal
from tlcoord._helpers.chat_rows import Message

_MOST_CHARACTERS = 1 << 22


class _GenerationTag(jinja2.ext.Extension):  # type: ignore[misc, unused-ignore]
    """Some templates mark the assistant's text with {% generation %}. The marks change no output."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(jinja2.utils.Namespace):  # type: ignore[misc, unused-ignore]
    """Python and Jinja2 give meanings to names with an underscore, so a template may not set those."""

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(name, str) or name.startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace may not have the attribute {name!r}")
        super().__setitem__(name, value)


def _namespace(*pairs: Any, **named: Any) -> _Namespace:
    namespace = _Namespace()
    for name, value in dict(*pairs, **named).items():
        namespace[name] = value
    return namespace


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _make_environment(today: datetime.datetime) -> jinja2.Environment:
    if [int(number) for number in re.findall(r"\d+", jinja2.__version__)] < [3, 1, 6]:
        raise Missing("Jinja2 3.1.6 or later, for a sandbox without known escapes")
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # The same chat must always give the same text.
    del environment.filters["random"], environment.globals["lipsum"]
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: today.strftime(pattern),
        namespace=_namespace,
        dict=lambda *pairs, **named: dict(*pairs, **named),  # the class's own methods could change a message
    )
    return environment


class ChatTemplate:
    def __init__(self, request: dict[str, Any]) -> None:
        self.name: str = request["name"]
        self._sources: dict[str, str] = request["templates"]
        self._special_tokens: dict[str, str] = request["special_tokens"]
        environment = _make_environment(datetime.datetime.fromisoformat(request["date"]))
        try:
            self._templates = {kind: environment.from_string(source) for kind, source in self._sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise Refusal(f"{self.name} has an error in its line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):
            raise Refusal(f"{self.name} nests too deeply") from None

    def mentions(self, word: str) -> bool:
        return any(f"'{word}'" in source or f'"{word}"' in source for source in self._sources.values())

    def render(
        self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any], prompts: bool = False
    ) -> str:
        """With `prompts`, the text ends with the generation prompt."""
        template = self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]
        given = {"documents": None} | self._special_tokens | variables
        try:
            text: str = template.render(given, messages=messages, tools=tools, add_generation_prompt=prompts)
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise Refusal(f"{self.name} cannot render this chat: {str(error)[:500]}") from None
        if len(text) > _MOST_CHARACTERS:
            raise Refusal(f"{self.name} renders this chat as over {_MOST_CHARACTERS:,} characters; split the chat")
        return text
