"""Reads the forms in which people store a chat: messages, ShareGPT, Alpaca, and prompts and completions as turns."""

import ast
import json
from dataclasses import dataclass, field
from typing import Any

from tlcoord._helpers.channel import Refusal

Message = dict[str, Any]

MOST_MESSAGES = 2000
# common/data/rows.cc knows these too.
LISTS_OF_TURNS = ("messages", "conversations", "conversation")

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SET_BY_US = ("messages", "tools", "documents", "add_generation_prompt")


@dataclass
class Chat:
    messages: list[Message]
    answers: list[int]  # the indices of the assistant's turns that may be trained on
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)


def read_chat(row: dict[str, Any], needs_answer: bool) -> Chat:
    row = {key: value for key, value in row.items() if value is not None}
    turns, first_answer = _turns_of(row, needs_answer)
    if len(turns) > MOST_MESSAGES:
        raise Refusal(f"this chat has {len(turns):,} messages, and the limit is {MOST_MESSAGES:,}; split it")
    messages = []
    answers = []
    for index, turn in enumerate(turns):
        try:
            message = _read_message(turn)
            counts = _counts(message.pop("weight", 1))
        except Refusal as problem:
            raise Refusal(f"message {index + 1} {problem}") from None
        if counts and message["role"] == "assistant" and index >= first_answer:
            answers.append(index)
        messages.append(message)
    if not messages:
        raise Refusal("this chat has no messages; remove it")
    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(row, "system")})
        answers = [index + 1 for index in answers]
    # A turn that opens the chat answers nothing, and has no generation prompt.
    return Chat(messages, [index for index in answers if index > 0], _tools_of(row), _variables_of(row))


def with_parsed_arguments(messages: list[Message]) -> list[Message]:
    """OpenAI's format has a tool call's arguments as JSON text, and most templates expect an object."""

    def parse(call: dict[str, Any]) -> dict[str, Any]:
        if isinstance(call.get("function"), dict):
            return call | {"function": parse(call["function"])}
        if not isinstance(call.get("arguments"), str):
            return call
        return call | {"arguments": _decoded(call["arguments"] or "{}", dict, "a tool call's 'arguments'")}

    return [m | {"tool_calls": list(map(parse, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def arguments_as_text(messages: list[Message]) -> list[str]:
    calls = [call for message in messages for call in message.get("tool_calls", [])]
    functions = [call["function"] if isinstance(call.get("function"), dict) else call for call in calls]
    return [function["arguments"] for function in functions if isinstance(function.get("arguments"), str)]


def _decoded(value: Any, kind: type, name: str) -> Any:
    """Tables hold nested values as text: JSON, or Python's notation if pandas wrote them."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            try:
                value = ast.literal_eval(value.strip())
            except (ValueError, TypeError, SyntaxError, RecursionError):
                raise Refusal(f"{name} is text that is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise Refusal(f"{name} must be {'a list' if kind is list else 'an object'}, and not {_excerpt(value)}")
    return value


def _excerpt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 40 else text[:40] + "..."


def _text(row: dict[str, Any], key: str) -> str:
    value = row.get(key, "")
    if not isinstance(value, str):
        raise Refusal(f"'{key}' must be a string, in quotes, and not {_excerpt(value)}")
    return value


def _turns_of(row: dict[str, Any], needs_answer: bool) -> tuple[list[Any], int]:
    """Also returns the index of the first turn that may be trained on."""
    for key in LISTS_OF_TURNS:
        if key in row:
            return _decoded(row[key], list, f"'{key}'"), 0
    if isinstance(row.get("prompt"), list) or isinstance(row.get("completion"), list):
        prompt = _as_turns(row, "prompt", "user")
        return prompt + (_as_turns(row, "completion", "assistant") if needs_answer else []), len(prompt)
    return _alpaca_turns(row, needs_answer), 0


def _as_turns(row: dict[str, Any], key: str, role: str) -> list[Any]:
    if key not in row:
        raise Refusal(f"this row has no '{key}'; give both 'prompt' and 'completion', or 'messages'")
    value = row[key]
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _alpaca_turns(row: dict[str, Any], needs_answer: bool) -> list[Any]:
    turns = []
    for pair in _decoded(row.get("history") or [], list, "'history'"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise Refusal(f"'history' must hold pairs of a question and an answer, and not {_excerpt(pair)}")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    question = "\n\n".join(filter(None, [_text(row, "instruction"), _text(row, "input")]))
    turns.append({"role": "user", "content": question})
    if needs_answer:
        if "output" not in row:
            raise Refusal("this row has an 'instruction' but no 'output'; give the answer under that name")
        turns.append({"role": "assistant", "content": _text(row, "output")})
    return turns


def _read_message(turn: Any) -> Message:
    if isinstance(turn, str) and turn.startswith("{"):
        turn = _decoded(turn, dict, "is wrong: it")
    if not isinstance(turn, dict):
        raise Refusal(f'is {_excerpt(turn)}; write it as {{"role": "user", "content": "..."}}')
    renamed = {} if turn.get("role") is not None else {"from": "role", "value": "content"}
    message = {renamed.get(key, key): value for key, value in turn.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise Refusal(f"needs 'role' and 'content', or 'from' and 'value', and has {_excerpt(list(turn))}")
    role = message["role"].strip().lower()
    message["role"] = _ROLES.get(role, role)
    if role == "function_call":  # ShareGPT's form of a tool call
        calls = _decoded(
            message.get("content"), list if str(message.get("content"))[:1] == "[" else dict, "is a call, and"
        )
        calls = calls if isinstance(calls, list) else [calls]
        message |= {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": c} for c in calls],
        }
    _read_tool_calls(message)
    _read_content(message)
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    if reasoning is not None:
        message.setdefault("thinking", reasoning)
        message["reasoning_content"] = reasoning
    return message


def _read_tool_calls(message: Message) -> None:
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)  # a template may only ask whether the key is there
        return
    calls = _decoded(message["tool_calls"], list, "is wrong: its 'tool_calls'")
    message["tool_calls"] = [_decoded(call, dict, "is wrong: each of its 'tool_calls'") for call in calls]


def _read_content(message: Message) -> None:
    content = message.get("content")
    if content is None:
        if "tool_calls" not in message:
            raise Refusal("has no 'content'")
    elif isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        for part in content:
            if part["type"] != "text" or not isinstance(part.get("text"), str):
                raise Refusal(f"has a part of type {_excerpt(part['type'])}; only text can be trained on")
        message["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str) and message["role"] not in ("tool", "ipython"):
        raise Refusal(f"has {_excerpt(content)} as its 'content', which must be a string, in quotes")


def _counts(weight: Any) -> bool:
    if weight not in (0, 1):
        raise Refusal(f"has the weight {_excerpt(weight)}; give 0 to leave it out of the loss, or 1")
    return bool(weight)


def _tools_of(row: dict[str, Any]) -> list[Any] | None:
    tools = _decoded(row.get("tools") or [], list, "'tools'")
    return [_decoded(tool, dict, "each entry of 'tools'") for tool in tools] or None


def _variables_of(row: dict[str, Any]) -> dict[str, Any]:
    variables = dict(_decoded(row.get("chat_template_kwargs") or {}, dict, "'chat_template_kwargs'"))
    for name in _SET_BY_US:
        if name in variables:
            raise Refusal(f"'chat_template_kwargs' may not set '{name}'; remove it")
    if row.get("documents"):
        variables["documents"] = _decoded(row["documents"], list, "'documents'")
    return variables
