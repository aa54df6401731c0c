"""Chats: tokens and masks against apply_chat_template, files against datasets, and the result in a chat pipeline."""

import json
import re
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

import chat_reference as reference
import datasets
import jinja2
import pandas
import product
import torch
import trl
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, pipeline

# What a template is refused for, or a chat under it.
REASONS = (
    "no end-of-turn token",
    "does not render an answer that is plain text",
    "does not render this chat's",
    "does not end one of this chat's answers",
    "in another way once that answer is added",
    "cannot render this chat",
)


def read_turns(path):
    """For each chat of a token file: each counted turn's sequence so far, and its first counted token."""
    data = Path(path).read_bytes()
    _, version, width, count, chats, _ = struct.unpack_from("<8sIIqqQ", data)
    assert version == 2
    tokens = list(struct.unpack_from(f"<{count}{'H' if width == 2 else 'I'}", data, 40))
    (span_count,) = struct.unpack_from("<q", data, len(data) - 24)
    spans = list(struct.iter_unpack("<3q", data[40 + count * width :][: 24 * span_count]))
    ends = struct.unpack_from(f"<{chats}q", data, 40 + count * width + 24 * span_count)
    turns = [[tokens[sequence:end], begin - sequence] for sequence, begin, end in spans]
    return [turns[begin:end] for begin, end in zip((0, *ends), ends, strict=False)]


class ChatTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def tokenize(self, data, tokenizer, *flags):
        """Returns the turns, or the refusal."""
        if isinstance(data, list):
            product.write_lines(self.folder / "chats.jsonl", data)
            data = self.folder / "chats.jsonl"
        output = self.folder / "out.tokens"
        command = [product.TLCOORD, "tokenize", data, "--tokenizer", tokenizer, "-o", output, *flags]
        result = subprocess.run([*command, "--chat-date", reference.DATE], capture_output=True, text=True, check=False)
        self.assertIn(result.returncode, (0, 2), result.stderr)
        return read_turns(output) if result.returncode == 0 else result.stderr

    def test_the_templates_of_the_tests(self):
        for style, (_, _, _, ends) in reference.STYLES.items():
            with self.subTest(style):
                folder, chats = self.folder / style, reference.chats_for(style)
                reference.write_style(folder, style)
                tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
                turns = [reference.counted_turns(tokenizer, chat, ends) for chat in chats]
                self.assertEqual(self.tokenize(chats, folder), turns)
                self.assertEqual(self.tokenize(chats, folder, "--loss-on", "last"), [each[-1:] for each in turns])
                whole = [[[reference.tokens_of(tokenizer, chat, None, False), 0]] for chat in chats]
                self.assertEqual(self.tokenize(chats, folder, "--loss-on", "all"), whole)

    def test_smollm2(self):
        folder = smollm2()
        tokenizer = AutoTokenizer.from_pretrained(folder)
        chats = reference.chats_for("smollm2")
        turns = [reference.counted_turns(tokenizer, chat, ["<|im_end|>"]) for chat in chats]
        self.assertEqual(self.tokenize(chats, folder), turns)
        self.assertIn("does not render this chat's 'tool_calls'", self.tokenize(reference.CHATS, folder))

    def test_every_template_of_trl_agrees_or_is_refused(self):
        paths = sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))
        rows = {"plain": (0, 3, 4), "system": (1,), "empty answer": (2,), "tools": (5,)}
        groups = {name: [reference.CHATS[row] for row in each] for name, each in rows.items()}
        refused = {}
        for path in paths:
            folder = self.folder / path.stem
            marks = re.findall(
                r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|</assistant>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{3,}\]", path.read_text()
            )
            reference.write_tokenizer(folder, "qwen", "</s>", sorted(set(marks)), path.read_text())
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
            for group, chats in groups.items():
                with self.subTest(f"{path.stem}, {group}"):
                    result = self.tokenize(chats, folder)
                    if isinstance(result, str):
                        reason = self.check_refusal(result, tokenizer, chats)
                        refused.setdefault(f"{group}: {reason}", []).append(path.stem)
                    else:
                        for chat, turns in zip(chats, result, strict=True):
                            self.check_turns(tokenizer, chat, turns)
        print(f"\nOf {len(paths)} templates, these are refused:")
        for reason, names in sorted(refused.items()):
            print(f"  {reason} ({len(names)}): {' '.join(names)}")
        for_plain = {name for reason, names in refused.items() if reason.startswith("plain") for name in names}
        self.assertEqual([name for name in for_plain if re.match("llama3|qwen|gemma|phi|smollm|mistral", name)], [])

    def check_refusal(self, message, tokenizer, chats):
        self.assertRegex(message, r"chats.jsonl:\d+: the model's chat template")
        reason = next((reason for reason in REASONS if reason in message), None)
        self.assertIsNotNone(reason, message)
        if reason == "cannot render this chat":
            with self.assertRaises((jinja2.TemplateError, TypeError), msg=message):
                [list(reference.answers_of(tokenizer, chat)) for chat in chats]
        return reason

    def check_turns(self, tokenizer, chat, turns):
        answers = [message for message in chat["messages"] if message["role"] == "assistant"]
        expected = reference.answers_of(tokenizer, chat)
        for answer, (tokens, first), (whole, wanted_first) in zip(answers, turns, expected, strict=True):
            self.assertEqual((tokens, first), (whole[: len(tokens)], wanted_first))
            self.assertIn(tokens[-1], tokenizer.all_special_ids)
            counted = tokenizer.decode(tokens[first:])
            self.assertIn(
                "Tromsø" if "tool_calls" in answer else answer["content"].split("</think>")[-1].strip(), counted
            )
            for message in chat["messages"]:
                if message["role"] != "assistant":
                    self.assertNotIn(message["content"].strip(), counted)
            # Only marks, and the header of another turn, may be left out at the end.
            rest = tokenizer.decode(whole[len(tokens) :], skip_special_tokens=True)
            self.assertIn(rest.strip(), ("", "assistant"))

    def test_files_that_datasets_and_pandas_write(self):
        reference.write_style(self.folder / "model", "qwen3")
        chats = [{"messages": chat["messages"], "tools": json.dumps(chat.get("tools"))} for chat in reference.CHATS]
        chats = [chat | {"tools": None} if chat["tools"] == "null" else chat for chat in chats]
        expected = self.tokenize(chats, self.folder / "model")
        self.assertEqual(len(expected), len(chats))
        table = datasets.Dataset.from_list(chats)
        table.to_parquet(self.folder / "a.parquet")
        table.to_json(self.folder / "a.jsonl.gz", compression="gzip")
        pandas.DataFrame(chats).to_csv(self.folder / "a.csv.gz")
        for name in ("a.parquet", "a.jsonl.gz", "a.csv.gz"):
            self.assertEqual(self.tokenize(self.folder / name, self.folder / "model"), expected, name)

    def test_the_loss_predicts_each_answer_from_its_own_rendering(self):
        """Under a template that rewrites earlier turns, on two replicas."""
        folder, template = smollm2("*.safetensors"), reference.TESTS / "chats/qwen3.jinja"
        chats = reference.CHATS[3:5]
        product.write_lines(self.folder / "chats.jsonl", chats)
        data = {"validation": "chats.jsonl", "chat_template": str(template)}
        job = {"task": "evaluate", "model": {"path": folder}, "data": data, "parallel": {"dp": 2}}
        product.run(job, self.folder)
        result = json.loads((self.folder / "out/evaluation.json").read_text())

        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.chat_template = template.read_text()
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        losses = []
        for chat in chats:
            for tokens, first in reference.counted_turns(tokenizer, chat, ["<|im_end|>"]):
                ids = torch.tensor(tokens)
                logits = model(ids[None]).logits[0, first - 1 : -1]
                losses += torch.nn.functional.cross_entropy(logits, ids[first:], reduction="none").tolist()
        self.assertEqual(result["tokens"], len(losses))
        self.assertAlmostEqual(result["loss"] * len(losses) / sum(losses), 1, delta=1e-5)

    def test_a_base_model_learns_to_answer_and_stop_in_the_chat_pipeline(self):
        """The template is the job's own, and its end-of-turn token is not the tokenizer's EOS."""
        reference.write_style(self.folder / "tokenizer", "gemma3")
        (self.folder / "tokenizer/chat_template.jinja").unlink()
        answers = {"Do the ranks agree?": "They agree.", "Count.": "1, 2, 3"}
        chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in answers.items()]
        product.write_lines(self.folder / "chats.jsonl", [{"messages": chat} for chat in chats])
        config = {"model_type": "llama", "vocab_size": 640, "hidden_size": 32, "intermediate_size": 64}
        job = {
            "model": {"config": config | {"num_hidden_layers": 2, "num_attention_heads": 2}},
            "data": {
                "train": "chats.jsonl",
                "tokenizer": "tokenizer/tokenizer.json",
                "chat_template": str(reference.TESTS / "chats/gemma3.jinja"),
            },
            "train": {"steps": 150, "global_batch_size": 2, "optimizer": {"lr": 0.005}},
        }
        product.run(job, self.folder)
        model = self.folder / "out/model"
        chat = pipeline("text-generation", model, tokenizer=PreTrainedTokenizerFast.from_pretrained(model))
        for question, answer in chats:
            reply = chat([question], max_new_tokens=40, do_sample=False)[0]["generated_text"][-1]
            self.assertEqual(reply, answer)


def smollm2(*more):
    return snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["config.json", "generation_config.json", "tokenizer*.json", *more],
    )


if __name__ == "__main__":
    unittest.main()
