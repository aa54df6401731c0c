"""Live comparisons of LoRA and of exports with PEFT and Transformers. Run them with `scripts/test peers`."""

import json
import os
import signal
import subprocess
import tempfile
import time
import unittest
import warnings
from pathlib import Path

import reference
import torch
from peft import LoraConfig, get_peft_model
from product import TLCOORD, cluster, read_lines, run_job
from safetensors.torch import load_file
from tiny_adapters import load_adapter, make_adapter
from tiny_models import SELF_CONTAINED, make_model
from transformers import AutoModelForCausalLM

TOLERANCE = 1e-5
TEXT = Path("/usr/share/common-licenses/GPL-3")
MESH = {"dp": 2, "tp": 2, "pp": 2}
TRAIN = {"steps": 10, "global_batch_size": 7, "optimizer": {"lr": 1e-3}}
DATA = {"train": str(TEXT), "tokenizer": "bytes", "shuffle": False, "sequence_length": 16}
SAMPLES = reference.stream_samples(list(TEXT.read_bytes()), 16)


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([inputs for inputs, _ in SAMPLES[100:104]])).logits


def load_strictly(base, folder):
    """PEFT only warns of tensors that are missing."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return load_adapter(base, folder)


class AgainstPeft(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        torch.manual_seed(1)

    def check_metrics(self, label, ours, theirs):
        pairs = [(a[key], b[key]) for a, b in zip(ours, theirs, strict=True) for key in ("loss", "grad_norm")]
        worst = max(abs(a - b) / abs(b) for a, b in pairs)
        print(f"\n  {label}: worst relative difference {worst:.1e}", end=" ", flush=True)
        self.assertLess(worst, TOLERANCE, label)

    def check_logits(self, ours, theirs):
        difference = torch.dist(logits_of(ours), logits_of(theirs)) / logits_of(theirs).norm()
        self.assertLess(difference.item(), TOLERANCE)

    def test_every_family_trains_and_exports_as_in_peft(self):
        """Both start from the adapter that a step at a rate of 0 leaves, which is our own initial one."""
        for family in ("tied", "untied", "llama", "qwen2", "qwen3", "mistral", *SELF_CONTAINED):
            with self.subTest(family):
                folder = self.folder / family
                base = folder / "base"
                make_model(family, base)
                job = {"model": {"path": str(base)}, "lora": {"rank": 4}, "data": DATA, "export": {"dtype": "fp32"}}
                run_job(job | {"train": TRAIN | {"steps": 1, "optimizer": {"lr": 0}}}, folder / "start")
                model = load_strictly(base, folder / "start/out/adapter")
                expected = reference.train(model, SAMPLES, TRAIN)
                for name, layout in (("one", {}), ("mesh", MESH)):
                    lines = run_job(job | {"train": TRAIN, "parallel": layout}, folder / name)
                    self.check_metrics(f"{family} {layout or 'on one rank'}", lines, expected)
                    self.check_logits(load_strictly(base, folder / name / "out/adapter"), model)
                    self.check_logits(reference.load_model(folder / name / "out/model"), model)

    def test_a_new_adapter_starts_as_pefts_does(self):
        make_model("llama", self.folder / "base")
        train = TRAIN | {"steps": 1, "optimizer": {"lr": 0}}
        run_job({"model": {"path": "base"}, "lora": {"rank": 256}, "data": DATA, "train": train}, self.folder)
        config = LoraConfig(r=256, target_modules="all-linear")
        get_peft_model(reference.load_model(self.folder / "base"), config).save_pretrained(self.folder / "theirs")
        ours, theirs = (
            load_file(self.folder / each / "adapter_model.safetensors") for each in ("out/adapter", "theirs")
        )
        self.assertEqual(ours.keys(), theirs.keys())
        for name, tensor in theirs.items():
            for measure in (torch.std, torch.max, torch.min):
                torch.testing.assert_close(measure(ours[name]), measure(tensor), rtol=0.05, atol=0, msg=name)

    def test_transformers_loads_the_adapter_by_itself(self):
        make_model("qwen3", self.folder / "base")
        run_job({"model": {"path": "base"}, "lora": True, "data": DATA, "train": TRAIN}, self.folder)
        alone = AutoModelForCausalLM.from_pretrained(self.folder / "out/adapter")
        self.check_logits(alone, reference.load_model(self.folder / "out/model"))

    def test_a_killed_mesh_trains_pefts_adapter_further(self):
        base, adapter = self.folder / "base", self.folder / "adapter"
        make_model("llama", base)
        make_adapter(base, {"r": 8, "lora_alpha": 12, "target_modules": "all-linear"}, adapter)
        # Steps of many micro-batches last long enough for the kill to land among the ten.
        train = TRAIN | {"global_batch_size": 400, "micro_batch_size": 1}
        job = {"model": {"path": "base", "adapter": "adapter"}, "data": DATA, "train": train, "parallel": MESH}
        job |= {"output": "out", "fault_tolerance": {"checkpoint_every": 2}}
        (self.folder / "job.json").write_text(json.dumps(job))
        metrics = self.folder / "out/metrics.jsonl"
        with cluster(workers=2, slots=4) as (state, _):

            def call(*words):
                command = [TLCOORD, *words, "--config", state / "client.yaml"]
                return subprocess.run(command, capture_output=True, text=True, check=True).stdout

            name = call("submit", self.folder / "job.json").strip()
            while not metrics.exists() or metrics.read_text().count("\n") < 3:
                self.assertNotEqual(json.loads(call("status", name, "--json"))["state"], "failed")
                time.sleep(0.01)
            os.kill(json.loads(call("status", name, "--json"))["ranks"][5]["pid"], signal.SIGKILL)
            call("wait", name)
        lines = list({line["step"]: line for line in read_lines(metrics)}.values())
        self.assertEqual((lines[0]["attempt"], lines[-1]["attempt"]), (0, 1))
        model = load_adapter(base, adapter)
        self.check_metrics("with a kill", lines, reference.train(model, SAMPLES, train))
        self.check_logits(load_strictly(base, self.folder / "out/adapter"), model)

    def test_exports_have_the_sources_type_and_load_from_shards(self):
        for family, dtype in (("llama", torch.bfloat16), ("untied", torch.float16), ("qwen3", torch.float32)):
            with self.subTest(family):
                folder = self.folder / family
                make_model(family, folder / "base")
                run_job({"model": {"path": "base"}, "data": DATA, "train": TRAIN}, folder)
                for name, flags in (("exact", ["--dtype", "fp32"]), ("shards", ["--max-shard-size", "12KB"])):
                    subprocess.run([TLCOORD, "export", folder / "out", folder / name, *flags], check=True)
                self.assertGreater(len(list((folder / "shards").glob("model-*.safetensors"))), 2)
                exact = reference.load_model(folder / "exact").to(dtype).state_dict()
                for name in ("out/model", "shards"):
                    loaded = AutoModelForCausalLM.from_pretrained(folder / name).state_dict()
                    torch.testing.assert_close(loaded, exact, rtol=0, atol=0)

    def test_smollm2_adapts_as_in_peft(self):
        base = reference.download(reference.SMOLLM2)
        train = {"steps": 3, "global_batch_size": 2, "optimizer": {"lr": 1e-4}}
        make_adapter(base, {"r": 16, "target_modules": "all-linear"}, self.folder / "start")
        job = {"model": {"path": base, "adapter": "start"}, "data": DATA, "train": train}
        lines = run_job(job, self.folder)
        model = load_adapter(base, self.folder / "start")
        self.check_metrics("SmolLM2", lines, reference.train(model.double().eval(), SAMPLES, train))
        saved = sum(path.stat().st_size for path in (self.folder / "out/checkpoints").glob("*/*"))
        share = saved / (12 * reference.load_model(base).num_parameters())
        print(f"\n  its checkpoint is {share:.2%} of a full one", end=" ", flush=True)
        self.assertLess(share, 0.04)
