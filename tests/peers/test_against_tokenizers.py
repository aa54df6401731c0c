"""`tlcoord tokenize` against the tokenizers library and AutoTokenizer. Run it with `scripts/test peers`."""

import itertools
import json
import random
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy
import reference
from product import TLCOORD, write_lines
from tiny_tokenizers import MORE_TEXT, STYLES, TEXT
from tokenizers import Tokenizer
from transformers import AutoTokenizer

HEADER_BYTES = 40
SCRIPTS = [(0x20, 0x24F), (0x300, 0x52F), (0x5D0, 0x6FF), (0x900, 0x97F), (0xE01, 0xE3A), (0x1100, 0x11FF)]
SCRIPTS += [(0x2000, 0x206F), (0x3000, 0x30FF), (0x4E00, 0x4FFF), (0xAC00, 0xADFF), (0x1F300, 0x1F64F)]


def hard_text(generator, pieces):
    source = TEXT + MORE_TEXT
    fragments = [source[i : i + 7] for i in range(len(source))] + ["<|endoftext|>", "<|im_end|>", " ", "\n"] * 20
    fragments += ["".join(chr(generator.randint(*script)) for _ in range(3)) for script in SCRIPTS * 100]
    return "".join(generator.choices(fragments, k=pieces))


def framed(ids, start, end):
    """A document that spells its own start or end token gets no second one."""
    ids = ids[1:] if start and ids[:2] == start * 2 else ids
    return ids if ids[-1:] == [end] else [*ids, end]


class Comparisons(unittest.TestCase):
    def check(self, tokenizer, config=None):
        """With a tokenizer_config.json, AutoTokenizer decides."""
        generator = random.Random(0)
        pieces = 3000 if config else 300_000  # several chunks
        long_text = hard_text(generator, pieces).replace("\0", "")  # a NUL would mark it as binary
        texts = [long_text, *(hard_text(generator, generator.randrange(5)) for _ in range(3000))]
        if config:  # a space at the start is ordinary text, on which tokenizer.json decides
            texts = [text.lstrip(" ▁") for text in texts]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "long.txt").write_bytes(texts[0].encode())
            write_lines(folder / "short.jsonl", [{"text": text} for text in texts[1:]])
            tokenizer.save(str(folder / "tokenizer.json"))
            (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"} | (config or {})))
            command = [TLCOORD, "tokenize", "long.txt", "short.jsonl", "--tokenizer", ".", "--output", "out"]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            ours = numpy.fromfile(folder / "out", "<u2", offset=HEADER_BYTES)
            if config:
                encoded = AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
            else:
                encoded = [each.ids for each in tokenizer.encode_batch(texts)]
        start, end = tokenizer.encode("").ids, tokenizer.token_to_id("<|endoftext|>")
        numpy.testing.assert_array_equal(ours, [token for ids in encoded for token in framed(ids, start, end)])

    def test_tokens_that_only_the_config_lists(self):
        for name in ("qwen", "llama3"):
            with self.subTest(name):
                tokenizer = STYLES[name]()
                listed = {token["id"]: token for token in json.loads(tokenizer.to_str())["added_tokens"]}
                listed[tokenizer.get_vocab_size()] = {"content": "<|im_end|>", "special": True}
                decoder = {str(id): {key: token[key] for key in token if key != "id"} for id, token in listed.items()}
                self.check(tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": decoder})

    def test_space_marks_of_llamas_tokenizer_class(self):
        for name, legacy in itertools.product(("llama2", "mistral"), (False, True)):
            with self.subTest(name, legacy=legacy):
                special = {"bos_token": "<s>", "unk_token": "</s>"}
                self.check(STYLES[name](), {"tokenizer_class": "LlamaTokenizer", "legacy": legacy} | special)

    def test_pretrained_tokenizers(self):
        for name in (reference.GPT2, reference.SMOLLM2):
            with self.subTest(name):
                self.check(Tokenizer.from_file(reference.download(name) + "/tokenizer.json"))

    def test_each_familys_components(self):
        for name, make in STYLES.items():
            with self.subTest(name):
                self.check(make())
