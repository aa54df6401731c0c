"""Live comparisons with PyTorch and Transformers. Run them with `scripts/test peers`.

TLCOORD_PEER_TEXT names the text to fine-tune and evaluate on; the default is a licence that the system has.
"""

import json
import math
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import reference
import torch
from product import TLCOORD, read_lines, run, run_job, write_lines
from tiny_models import SELF_CONTAINED, make_model
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

TOLERANCE = 1e-5
ROUTED_KEYS = ("loss", "grad_norm", "aux_loss")
LAYOUTS = [{}, {"dp": 2}, {"tp": 2}, {"pp": 2}, {"pp": 3}, {"dp": 2, "tp": 2, "pp": 2}]
TEXT_PATH = Path(os.environ.get("TLCOORD_PEER_TEXT", "/usr/share/common-licenses/GPL-3")).resolve()
PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "ROMEO:\nBut soft", "日本の首都は", "1, 2, 3,"]


class Comparisons(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def check_close(self, label, pairs, tolerance=TOLERANCE):
        worst = max(abs(ours - theirs) / abs(theirs) for ours, theirs in pairs)
        print(f"\n  {label}: worst relative difference {worst:.1e}", end=" ", flush=True)
        self.assertLess(worst, tolerance, label)

    def check_metrics(self, label, ours, theirs, keys=("loss", "grad_norm", "lr")):
        self.check_close(label, [(a[key], b[key]) for a, b in zip(ours, theirs, strict=True) for key in keys])

    def test_every_layout_matches_and_exports(self):
        torch.manual_seed(1)
        config = GPT2Config(vocab_size=257, n_positions=48, n_embd=48, n_layer=4, n_head=4)
        config.bos_token_id = config.eos_token_id = None
        GPT2LMHeadModel(config).save_pretrained(self.folder / "start")
        text = Path("/usr/share/common-licenses/GPL-3")
        samples = reference.stream_samples(list(text.read_bytes()), 48)
        train = {"steps": 10, "global_batch_size": 7, "optimizer": {"lr": 1e-3, "warmup_steps": 2}}
        model = reference.load_model(self.folder / "start")
        expected = reference.train(model, samples, train)
        final_loss = reference.validation_loss(model, samples[:20])

        for index, layout in enumerate(LAYOUTS):
            with self.subTest(layout):
                data = {"train": str(text), "tokenizer": "bytes", "shuffle": False}
                job = {"parallel": layout, "model": {"path": "../start"}, "data": data, "train": train}
                self.check_metrics(layout or "one rank", run_job(job, self.folder / str(index)), expected)
                exported = reference.load_model(self.folder / f"{index}/out/model")
                self.check_close("  its export", [(reference.validation_loss(exported, samples[:20]), final_loss)])

    def test_every_family_matches_and_exports(self):
        torch.manual_seed(1)
        text = Path("/usr/share/common-licenses/GPL-3")
        samples = reference.stream_samples(list(text.read_bytes()), 64)
        train = {"steps": 10, "global_batch_size": 7, "optimizer": {"lr": 1e-3}}
        for family in ("llama", "qwen2", "qwen3", "mistral", *SELF_CONTAINED):
            with self.subTest(family):
                folder = self.folder / family
                make_model(family, folder / "start")
                model = reference.load_model(folder / "start")
                data = {"train": str(text), "tokenizer": "bytes", "shuffle": False, "sequence_length": 64}
                job = {"parallel": LAYOUTS[-1], "model": {"path": "start"}, "data": data, "train": train}
                job |= {"export": {"dtype": "fp32"}}
                self.check_metrics(family, run_job(job, folder), reference.train(model, samples, train))
                both = (reference.load_model(folder / "out/model"), model)
                self.check_close("  its export", [[reference.validation_loss(each, samples[:20]) for each in both]])

    def test_experts_match_under_ep_from_either_form_of_files(self):
        torch.manual_seed(2)
        text = Path("/usr/share/common-licenses/GPL-3")
        samples = reference.stream_samples(list(text.read_bytes()), 64)
        data = {"train": str(text), "tokenizer": "bytes", "shuffle": False, "sequence_length": 64}
        for family in ("qwen3_moe", "mixtral"):
            make_model(family, self.folder / family)
            stacked = self.folder / f"{family}-stacked"
            reference.load_model(self.folder / family).save_pretrained(stacked, save_original_format=False)
            for coefficient, start in ((0, self.folder / family), (0.1, stacked)):
                with self.subTest(family, coefficient=coefficient), tempfile.TemporaryDirectory() as folder:
                    train = {"steps": 10, "global_batch_size": 7, "router_aux_loss": coefficient}
                    train |= {"optimizer": {"lr": 1e-3}}
                    job = {"parallel": {"ep": 2, "tp": 2, "pp": 2}, "model": {"path": str(start)}, "data": data}
                    ours = run_job(job | {"train": train, "export": {"dtype": "fp32"}}, folder)
                    model = reference.load_model(self.folder / family)
                    self.check_metrics(family, ours, reference.train(model, samples, train), ROUTED_KEYS)
                    both = (reference.load_model(Path(folder, "out/model")), model)
                    self.check_close("  its export", [[reference.validation_loss(each, samples[:20]) for each in both]])

    def test_one_sequence_in_one_layer_has_the_aux_loss_of_transformers(self):
        make_model("mixtral", self.folder / "start")
        model = reference.load_model(self.folder / "start")
        sample = reference.stream_samples(list(range(30)), 20)[0]
        logits = model(input_ids=torch.tensor([sample[0]]), output_router_logits=True).router_logits
        theirs = torch.stack([load_balancing_loss_func((layer,), 4, 2) for layer in logits]).mean()
        self.check_close("aux loss", [(reference.losses_with_experts(model, [sample])[1].item(), theirs.item())])

    def test_random_weights_follow_the_config(self):
        gpt2 = {"n_positions": 64, "n_embd": 128, "n_layer": 2, "n_head": 4}
        qwen3 = {"model_type": "qwen3", "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
        qwen3 |= {"num_attention_heads": 4, "num_key_value_heads": 2}
        for index, config in enumerate(
            [gpt2, qwen3, *(qwen3 | {"model_type": each} for each in ("phi3", "gemma3_text"))]
        ):
            folder = self.folder / str(index)
            train = {"steps": 1, "global_batch_size": 1, "optimizer": {"lr": 0}}
            data = {"train": "/usr/share/common-licenses/GPL-3"}
            run_job({"model": {"config": config | {"vocab_size": 256}}, "data": data, "train": train}, folder)
            subprocess.run([TLCOORD, "export", folder / "out", folder / "again"], check=True)
            ours = reference.load_model(folder / "again")
            for name, theirs in AutoModelForCausalLM.from_config(ours.config).state_dict().items():
                mine, deviation = ours.state_dict()[name], theirs.std().item()
                self.assertAlmostEqual(mine.std().item(), deviation, delta=0.05 * deviation, msg=name)
                self.assertAlmostEqual(mine.mean().item(), theirs.mean().item(), delta=2e-3, msg=name)

    def test_pretrained_models_evaluate_and_generate(self):
        text = TEXT_PATH.read_bytes()[-20_000:].decode()
        (self.folder / "held-out.txt").write_bytes(text.encode())
        write_lines(self.folder / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
        tasks = {
            "evaluate": {"data": {"validation": "../held-out.txt"}},
            "generate": {"generate": {"prompts": "../prompts.jsonl", "max_new_tokens": 32}},
        }
        for name, sharded in ((reference.GPT2, LAYOUTS[-1]), (reference.SMOLLM2, {"tp": 3, "pp": 2})):
            path = reference.download(name)
            model, tokenizer = reference.load_model(path), AutoTokenizer.from_pretrained(path)
            # AutoTokenizer leaves out the step of SmolLM2's tokenizer.json that splits digits.
            encode = Tokenizer.from_file(path + "/tokenizer.json").encode
            samples = reference.stream_samples([*encode(text).ids, tokenizer.eos_token_id], 1024)
            perplexity = math.exp(reference.validation_loss(model, samples))
            tokens = [reference.greedy_tokens(model, encode(prompt).ids, 32) for prompt in PROMPTS]
            texts = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for layout in ({}, sharded):
                with self.subTest(name, **layout), tempfile.TemporaryDirectory(dir=self.folder) as folder:
                    for task, keys in tasks.items():
                        run({"task": task, "parallel": layout, "model": {"path": path}} | keys, folder)
                    ours = json.loads(Path(folder, "out/evaluation.json").read_text())["perplexity"]
                    self.check_close(f"{name} {layout}: perplexity {ours:.4f}", [(ours, perplexity)], 1e-4)
                    lines = read_lines(Path(folder, "out/completions.jsonl"))
                    self.assertEqual([line["tokens"] for line in lines], tokens)
                    self.assertEqual([line["text"] for line in lines], texts)

    def test_distilgpt2_fine_tunes_across_two_workers(self):
        folder = reference.download("distilbert/distilgpt2")
        text = TEXT_PATH.read_bytes().decode()
        (self.folder / "held-out.txt").write_bytes(text[-4000:].encode())
        tokenizer = Tokenizer.from_file(folder + "/tokenizer.json")
        tokens, held_out = ([*tokenizer.encode(part).ids, 50256] for part in (text, text[-4000:]))

        train = {"steps": 10, "global_batch_size": 4, "optimizer": {"lr": 5e-5}}
        data = {"train": str(TEXT_PATH), "validation": "held-out.txt", "sequence_length": 64, "shuffle": False}
        job = {"parallel": {"dp": 2}, "model": {"path": folder}, "data": data, "train": train}
        lines = run_job(job, self.folder, workers=2)
        training, validation = (reference.stream_samples(each, 64) for each in (tokens, held_out))

        # In fp32, PyTorch's own losses stray by up to 5e-5 from these.
        model = reference.load_model(folder).double()
        before = reference.validation_loss(model, validation)
        self.check_metrics("losses", lines, reference.train(model, training, train), ["loss"])
        export = self.folder / "out/model"
        after = reference.validation_loss(reference.load_model(export), validation)
        self.check_close(f"the export's loss ({before:.4f} to {after:.4f})", [(lines[-1]["validation_loss"], after)])
        self.assertLess(after, before)
        self.assertEqual(AutoTokenizer.from_pretrained(export).encode(text[-4000:]), held_out[:-1])
