"""Renders chats for common/data/chat_encoder.cc, which finds the counted tokens.

The first answer is a JSON object about how the template ends a turn. Then each message is a row, as JSON. It is
answered by one message for each counted turn, and an empty one. A turn's message has the length of the prompt in four
bytes, the prompt, and the rendering through that turn.
"""

import json
import os
import resource
import struct
from collections.abc import Iterator
from typing import Any

from tlcoord._helpers import channel
from tlcoord._helpers.channel import Refusal
from tlcoord._helpers.chat_rows import Chat, Message, arguments_as_text, read_chat, with_parsed_arguments
from tlcoord._helpers.chat_template import ChatTemplate

_MOST_MEMORY_GIB = 1
_SECONDS_FOR_A_CHAT = 3.0
_SECONDS_FOR_A_MESSAGE = 0.05
_USUAL_ROLES = ("system", "user", "assistant", "tool", "developer", "ipython", "function")
_OTHER_TEMPLATE = "or set data.chat_template to a template that does"


class Renderer:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._shown = {"user", "assistant"}  # the roles, and other parts of chats, that the template is known to render

    def turn_endings(self) -> dict[str, str]:
        """What follows an answer at the end of a chat, and what follows it before another question."""
        answer = "An answer 7e1b"
        question = {"role": "user", "content": "A question"}
        exchange = [question, {"role": "assistant", "content": answer}]
        endings = {}
        for place, messages in (("last", exchange), ("earlier", [*exchange, question])):
            _, found, endings[place] = self._template.render(messages, None, {}).rpartition(answer)
            if not found:
                raise Refusal(
                    f"{self._template.name} does not render an answer that is plain text; fix it, {_OTHER_TEMPLATE}"
                )
        return endings

    def turns(self, chat: Chat, counted: str) -> Iterator[tuple[str, str]]:
        """For each counted turn, the prompt and the rendering through that turn."""
        if counted == "prompt" and len(chat.messages) > 1 and chat.messages[-1]["role"] == "assistant":
            chat.messages.pop()  # the answer that is to be generated
        self._settle_arguments(chat)
        self._require_all_shown(chat)
        if counted in ("all", "prompt"):
            yield "", self._render(chat, chat.messages, prompts=counted == "prompt")
            return
        if not chat.answers:
            raise Refusal("this chat has no assistant's answer to train on; add one, or remove the chat")
        for index in chat.answers[-1:] if counted == "last" else chat.answers:
            prompt = self._render(chat, chat.messages[:index], prompts=True)
            answered = self._render(chat, chat.messages[: index + 1])
            if not answered.startswith(prompt):
                self._require_same_history(chat, index, prompt, answered)
            yield prompt, answered

    def _render(self, chat: Chat, messages: list[Message], prompts: bool = False) -> str:
        return self._template.render(messages, chat.tools, chat.variables, prompts)

    def _try_render(self, chat: Chat, messages: list[Message]) -> str | None:
        try:
            return self._render(chat, messages)
        except Refusal:
            return None

    def _settle_arguments(self, chat: Chat) -> None:
        """Arguments stay text for a template that takes text. Another would fail, drop them or quote them again."""
        texts = arguments_as_text(chat.messages)
        if not texts:
            return
        rendered = self._try_render(chat, chat.messages)
        if rendered is None or any(text not in rendered or json.dumps(text) in rendered for text in texts):
            chat.messages = with_parsed_arguments(chat.messages)

    def _require_all_shown(self, chat: Chat) -> None:
        """Many templates skip what they do not know, and the model would be trained without it."""
        parts = {message["role"] for message in chat.messages if message.get("content")}
        parts |= {"tool_calls" for message in chat.messages if "tool_calls" in message}
        parts |= {"tools"} if chat.tools else set()
        for part in sorted(parts - self._shown):
            name = self._template.name
            if part not in (*_USUAL_ROLES, "tools", "tool_calls") and not self._template.mentions(part):
                raise Refusal(f"{name} has no role '{part[:40]}'; use system, user, assistant or tool")
            if self._render(chat, chat.messages) == self._render_without(chat, part):
                what = f"'{part}'" if part in ("tools", "tool_calls") else f"messages of the role '{part}'"
                raise Refusal(f"{name} does not render this chat's {what}; remove them, {_OTHER_TEMPLATE}")
            self._shown.add(part)

    def _render_without(self, chat: Chat, part: str) -> str | None:
        if part == "tools":
            return self._try_render(Chat([], [], None, chat.variables), chat.messages)
        if part == "tool_calls":
            return self._try_render(chat, [{k: v for k, v in m.items() if k != part} for m in chat.messages])
        return self._try_render(chat, [m | {"content": "?"} if m["role"] == part else m for m in chat.messages])

    def _require_same_history(self, chat: Chat, index: int, prompt: str, answered: str) -> None:
        """The two may differ within the generation prompt. Any earlier, other roles' words would be counted."""
        history = os.path.commonprefix([prompt, self._render(chat, chat.messages[:index])])
        previous = chat.messages[index - 1].get("content")
        end = history.rfind(previous.strip()) if isinstance(previous, str) and previous.strip() else -1
        if end >= 0:
            history = history[: end + len(str(previous).strip())]
        if not answered.startswith(history.rstrip()):
            raise Refusal(
                f"{self._template.name} renders the messages before message {index + 1} in another way once that "
                "answer is added, so the answer's tokens cannot be told apart. Some templates do so with a system "
                "message: join it to the first question, or set data.chat_template"
            )


def main(request: dict[str, Any]) -> None:
    # The limit is on memory that can be written to, so libraries and locale files do not count.
    limit = _MOST_MEMORY_GIB << 30
    if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[0] <= limit:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    try:
        _serve(request)
    except MemoryError:
        raise Refusal(f"{request['name']} needs over {_MOST_MEMORY_GIB} GiB of memory; check its loops") from None
    except UnicodeEncodeError:
        raise Refusal("this chat has half of a UTF-16 surrogate pair, which is no character; remove it") from None


def _serve(request: dict[str, Any]) -> None:
    channel.limit_cpu_time(_SECONDS_FOR_A_CHAT)
    renderer = Renderer(ChatTemplate(request))
    channel.send(json.dumps(renderer.turn_endings(), ensure_ascii=False).encode())
    channel.limit_cpu_time(0)
    for row in channel.receive():
        chat = read_chat(json.loads(row), needs_answer=request["counted"] != "prompt")
        channel.limit_cpu_time(_SECONDS_FOR_A_CHAT + _SECONDS_FOR_A_MESSAGE * len(chat.messages))
        for prompt, answered in renderer.turns(chat, request["counted"]):
            start = prompt.encode()
            channel.send(struct.pack("=I", len(start)) + start + answered.encode())
        channel.limit_cpu_time(0)
        channel.send(b"")
