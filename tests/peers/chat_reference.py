"""The tokens that count in a chat, from Transformers' apply_chat_template, and the test templates' tokenizers."""

import datetime
import json
import shutil
from pathlib import Path
from unittest import mock

from transformers import PreTrainedTokenizerFast

TESTS = Path(__file__).resolve().parents[1]
CHATS = [json.loads(line) for line in (TESTS / "chats/chats.jsonl").read_text().splitlines()]
DATE = "2025-03-09"

# Each template's tokenizer in tests/golden, its EOS, its other special tokens, and those that end an answer.
_CHATML = ("qwen", "<|im_end|>", ["<|im_start|>"], ["<|im_end|>"])
STYLES = {
    "llama3": ("llama3", "</s>", ["<|start_header_id|>", "<|end_header_id|>"], ["<|eot_id|>", "<|eom_id|>"]),
    "qwen2_5": _CHATML,
    "qwen3": _CHATML,
    "mistral": ("mistral", "</s>", [], ["</s>"]),
    "gemma3": ("gemma3", "</s>", [], ["<end_of_turn>"]),
    "phi3": ("phi3", "<|endoftext|>", ["<|system|>"], ["<|end|>"]),
}
WITH_TOOLS = ("llama3", "qwen2_5", "qwen3")


def write_tokenizer(folder, golden, eos, special, template):
    """Returns its tokenizer_config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(TESTS / f"golden/tokenizers/{golden}.json", folder / "tokenizer.json")
    config = {"bos_token": "<s>", "eos_token": eos, "additional_special_tokens": special}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)
    return config


def write_style(folder, style):
    golden, eos, special, ends = STYLES[style]
    return write_tokenizer(folder, golden, eos, special + ends, (TESTS / f"chats/{style}.jinja").read_text())


def chats_for(style):
    return [chat for chat in CHATS if "tools" not in chat or style in WITH_TOOLS]


def tokens_of(tokenizer, chat, count, prompts):
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.datetime.fromisoformat(DATE)
        return tokenizer.apply_chat_template(
            chat["messages"][:count],
            tools=chat.get("tools"),
            add_generation_prompt=prompts,
            return_dict=False,
            **chat.get("chat_template_kwargs", {}),
        )


def answers_of(tokenizer, chat):
    """For each assistant turn: the tokens through it, and the first that differs from its prompt's."""
    for index, message in enumerate(chat["messages"]):
        if message["role"] == "assistant":
            prompt, answered = tokens_of(tokenizer, chat, index, True), tokens_of(tokenizer, chat, index + 1, False)
            yield (
                answered,
                next((i for i, (a, b) in enumerate(zip(prompt, answered, strict=False)) if a != b), len(prompt)),
            )


def counted_turns(tokenizer, chat, end_tokens):
    """The same, cut after the end-of-turn token."""
    ends = tokenizer.convert_tokens_to_ids(end_tokens)
    return [
        [tokens[: next(i for i in range(first, len(tokens)) if tokens[i] in ends) + 1], first]
        for tokens, first in answers_of(tokenizer, chat)
    ]


def golden_chats(scratch):
    styles = {}
    for style, (golden, _, _, ends) in STYLES.items():
        config = write_style(scratch / style, style)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(scratch / style)
        turns = [counted_turns(tokenizer, chat, ends) for chat in chats_for(style)]
        styles[style] = {"tokenizer": golden, "config": config, "date": DATE, "turns": turns}
    return styles
