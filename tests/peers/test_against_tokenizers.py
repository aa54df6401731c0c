"""`tlcoord tokenize` against the tokenizers library. Run it with `scripts/test peers`."""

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

HEADER_BYTES = 40
SCRIPTS = [(0x20, 0x24F), (0x300, 0x52F), (0x5D0, 0x6FF), (0x900, 0x97F), (0xE01, 0xE3A), (0x1100, 0x11FF)]
SCRIPTS += [(0x2000, 0x206F), (0x3000, 0x30FF), (0x4E00, 0x4FFF), (0xAC00, 0xADFF), (0x1F300, 0x1F64F)]


def hard_text(generator, pieces):
    source = TEXT + MORE_TEXT
    fragments = [source[i : i + 7] for i in range(len(source))] + ["<|endoftext|>", "<|im_end|>", " ", "\n"] * 20
    fragments += ["".join(chr(generator.randint(*script)) for _ in range(3)) for script in SCRIPTS * 100]
    return "".join(generator.choices(fragments, k=pieces))


class Comparisons(unittest.TestCase):
    def check(self, tokenizer):
        generator = random.Random(0)
        long_text = hard_text(generator, 300_000).replace("\0", "")  # several chunks; a NUL would mark it as binary
        short_texts = [hard_text(generator, generator.randrange(5)) for _ in range(3000)]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "long.txt").write_bytes(long_text.encode())
            write_lines(folder / "short.jsonl", [{"text": text} for text in short_texts])
            tokenizer.save(str(folder / "tokenizer.json"))
            (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
            command = [TLCOORD, "tokenize", "long.txt", "short.jsonl", "--tokenizer", ".", "--output", "out"]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            ours = numpy.fromfile(folder / "out", "<u2", offset=HEADER_BYTES)
        end = tokenizer.token_to_id("<|endoftext|>")
        theirs = [token for each in tokenizer.encode_batch([long_text, *short_texts]) for token in (*each.ids, end)]
        numpy.testing.assert_array_equal(ours, theirs)

    def test_pretrained_tokenizers(self):
        for name in (reference.GPT2, reference.SMOLLM2):
            with self.subTest(name):
                self.check(Tokenizer.from_file(reference.download(name) + "/tokenizer.json"))

    def test_each_familys_components(self):
        for name, make in STYLES.items():
            with self.subTest(name):
                self.check(make())
