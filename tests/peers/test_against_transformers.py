"""Live comparisons with PyTorch, Transformers and tokenizers. Run them with `scripts/test peers`.

TLCOORD_PEER_TEXT names the text to fine-tune on; the default is a licence that the system has.
"""

import os
import random
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy
import reference
import torch
from huggingface_hub import snapshot_download
from make_goldens import TEXT
from product import TLCOORD, run_job
from tokenizers import Tokenizer
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

TOLERANCE = 1e-5
LAYOUTS = [{}, {"dp": 2}, {"tp": 2}, {"pp": 2}, {"pp": 3}, {"dp": 2, "tp": 2, "pp": 2}]
CACHE_HEADER_BYTES = 40


def download_distilgpt2():
    patterns = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    return snapshot_download("distilbert/distilgpt2", allow_patterns=patterns)


def cached_tokens(output):
    return [numpy.fromfile(path, "<i4", offset=CACHE_HEADER_BYTES).tolist() for path in output.glob("cache/*")]


class Comparisons(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def check_close(self, label, pairs):
        worst = max(abs(ours - theirs) / abs(theirs) for ours, theirs in pairs)
        print(f"\n  {label}: worst relative difference {worst:.1e}", end=" ", flush=True)
        self.assertLess(worst, TOLERANCE, label)

    def check_metrics(self, label, ours, theirs, keys=("loss", "grad_norm", "lr")):
        self.check_close(label, [(a[key], b[key]) for a, b in zip(ours, theirs, strict=True) for key in keys])

    def test_every_layout_matches_and_exports(self):
        torch.manual_seed(1)
        config = GPT2Config(vocab_size=257, n_positions=48, n_embd=48, n_layer=4, n_head=4)
        config.bos_token_id = config.eos_token_id = None
        GPT2LMHeadModel(config).save_pretrained(self.folder / "start")
        text = Path("/usr/share/common-licenses/GPL-3")
        tokens = list(text.read_bytes())
        train = {"steps": 10, "global_batch_size": 7, "optimizer": {"lr": 1e-3, "warmup_steps": 2}}
        model = reference.load_model(self.folder / "start")
        expected = reference.train(model, tokens, 48, train)
        final_loss = reference.validation_loss(model, tokens[:1000], 48)

        for index, layout in enumerate(LAYOUTS):
            with self.subTest(layout):
                data = {"train": str(text), "tokenizer": "bytes", "shuffle": False}
                job = {"parallel": layout, "model": {"path": "../start"}, "data": data, "train": train}
                self.check_metrics(layout or "one rank", run_job(job, self.folder / str(index)), expected)
                exported = reference.load_model(self.folder / f"{index}/out/model")
                self.check_close("  its export", [(reference.validation_loss(exported, tokens[:1000], 48), final_loss)])

    def test_random_weights_follow_the_config(self):
        config = {"vocab_size": 256, "n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 4}
        train = {"steps": 1, "global_batch_size": 1, "optimizer": {"lr": 0}}
        data = {"train": "/usr/share/common-licenses/GPL-3"}
        run_job({"model": {"config": config}, "data": data, "train": train}, self.folder)
        subprocess.run([TLCOORD, "export", self.folder / "out", self.folder / "again"], check=True)
        ours = reference.load_model(self.folder / "again")
        for name, theirs in GPT2LMHeadModel(ours.config).state_dict().items():
            mine = ours.state_dict()[name]
            self.assertAlmostEqual(mine.std().item(), theirs.std().item(), delta=0.05 * theirs.std().item(), msg=name)
            self.assertAlmostEqual(mine.mean().item(), theirs.mean().item(), delta=2e-3, msg=name)

    def test_tokens_of_hard_text(self):
        generator = random.Random(0)
        fragments = [TEXT[i : i + 7] for i in range(len(TEXT))] + ["<|endoftext|>", " ", "\n"]
        text = "".join(generator.choices(fragments, k=300_000))  # several of the tokeniser's chunks
        (self.folder / "hard.txt").write_bytes(text.encode())
        tokenizer = download_distilgpt2() + "/tokenizer.json"
        job = {
            "model": {"config": {"n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}},
            "data": {"train": "hard.txt", "format": "text", "tokenizer": tokenizer},
            "train": {"steps": 1, "global_batch_size": 1},
        }
        run_job(job, self.folder)
        self.assertTrue(
            cached_tokens(self.folder / "out") == [[*Tokenizer.from_file(tokenizer).encode(text).ids, 50256]]
        )

    def test_distilgpt2_fine_tunes_across_two_workers(self):
        folder = download_distilgpt2()
        path = Path(os.environ.get("TLCOORD_PEER_TEXT", "/usr/share/common-licenses/GPL-3")).resolve()
        text = path.read_bytes().decode()
        (self.folder / "held-out.txt").write_bytes(text[-4000:].encode())
        tokenizer = Tokenizer.from_file(folder + "/tokenizer.json")
        tokens, held_out = ([*tokenizer.encode(part).ids, 50256] for part in (text, text[-4000:]))

        train = {"steps": 10, "global_batch_size": 4, "optimizer": {"lr": 5e-5}}
        data = {"train": str(path), "validation": "held-out.txt", "sequence_length": 64, "shuffle": False}
        job = {"parallel": {"dp": 2}, "model": {"path": folder}, "data": data, "train": train}
        lines = run_job(job, self.folder, workers=2)
        self.assertTrue(sorted(cached_tokens(self.folder / "out")) == sorted([tokens, held_out]))

        model = reference.load_model(folder)
        before = reference.validation_loss(model, held_out, 64)
        self.check_metrics("losses", lines, reference.train(model, tokens, 64, train), ["loss"])
        export = self.folder / "out/model"
        after = reference.validation_loss(reference.load_model(export), held_out, 64)
        self.check_close(f"the export's loss ({before:.4f} to {after:.4f})", [(lines[-1]["validation_loss"], after)])
        self.assertLess(after, before)
        self.assertEqual(AutoTokenizer.from_pretrained(export).encode(text[-4000:]), held_out[:-1])
