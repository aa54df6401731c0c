"""Collectives, training and generation at several layouts, against known results and Transformers."""

import functools
import json

import curves
import numpy
import reference
import torch
from machine import json_lines
from tiny_adapters import load_adapter, make_adapter
from transformers import AutoConfig, AutoModelForCausalLM

LENGTH = 128
TRAIN = {"steps": 6, "global_batch_size": 4, "micro_batch_size": 1, "optimizer": {"lr": 1e-3}}
MODELS = {
    "gpt2": {"n_positions": LENGTH, "n_embd": 128, "n_layer": 2, "n_head": 4},
    "qwen3": {"max_position_embeddings": LENGTH, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    | {"use_sliding_window": True, "sliding_window": 48, "max_window_layers": 1},
    "phi3": {"max_position_embeddings": LENGTH, "hidden_size": 128, "intermediate_size": 256, "pad_token_id": None}
    | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "partial_rotary_factor": 0.5},
    "gemma3_text": {"max_position_embeddings": LENGTH, "hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "final_logit_softcapping": 5.0}
    | {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"max_position_embeddings": LENGTH, "hidden_size": 128, "moe_intermediate_size": 64, "head_dim": 32}
    | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "router_aux_loss_coef": 0.01}
    | {"num_experts": 16, "num_experts_per_tok": 4},
    # Every token uses all experts, since in bf16 some would otherwise choose other ones than in fp32.
    "mixtral": {"max_position_embeddings": LENGTH, "hidden_size": 128, "intermediate_size": 64}
    | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "router_aux_loss_coef": 0.01}
    | {"num_local_experts": 4, "num_experts_per_tok": 4},
}
DENSE_CASES = [
    ("train", "gpt2", "fp32", {}),
    ("train", "gpt2", "bf16", {}),
    ("train", "qwen3", "fp32", {}),
    ("train", "qwen3", "bf16", {}),
    ("generate", "qwen3", "fp32", {}),
    ("train", "phi3", "bf16", {}),
    ("generate", "phi3", "fp32", {}),
    ("train", "gemma3_text", "fp32", {}),
    ("train", "gemma3_text", "bf16", {}),
    ("generate", "gemma3_text", "fp32", {}),
    ("lora", "qwen3", "fp32", {}),
    ("lora", "phi3", "bf16", {}),
    ("train", "gpt2", "fp32", {"dp": 2}),
    ("train", "gpt2", "fp32", {"tp": 2}),
    ("train", "gpt2", "fp32", {"pp": 2}),
    ("train", "gpt2", "fp32", {"dp": 2, "tp": 2, "pp": 2}),
    ("train", "qwen3", "bf16", {"dp": 2, "tp": 2, "pp": 2}),
    ("lora", "qwen3", "bf16", {"dp": 2, "tp": 2, "pp": 2}),
    ("generate", "qwen3", "fp32", {"tp": 2, "pp": 2}),
    ("train", "gpt2", "fp32", {"tp": 2, "sequence_parallel": False}),
    ("train", "qwen3", "fp32", {"tp": 4, "sequence_parallel": True}),
    ("train", "gpt2", "bf16", {"dp": 2, "zero": 2}),
    ("train", "gemma3_text", "fp32", {"dp": 4, "zero": 3, "zero_group": 2}),
    ("train", "gemma3_text", "bf16", {"cp": 3}),
    ("train", "qwen3", "bf16", {"dp": 2, "cp": 2, "tp": 2, "zero": 3}),
    ("lora", "qwen3", "bf16", {"cp": 2, "pp": 2, "zero": 3}),
]
EXPERT_CASES = [
    ("train", "qwen3_moe", "fp32", {}),
    ("train", "mixtral", "bf16", {}),
    ("generate", "qwen3_moe", "fp32", {}),
    ("lora", "qwen3_moe", "fp32", {}),
    ("train", "qwen3_moe", "fp32", {"ep": 4, "zero": 3}),
    ("train", "qwen3_moe", "fp32", {"ep": 2, "tp": 2, "pp": 2}),
    ("train", "mixtral", "bf16", {"dp": 4, "ep": 2, "cp": 2, "zero": 1}),
    ("lora", "mixtral", "bf16", {"ep": 2}),
    ("generate", "qwen3_moe", "fp32", {"ep": 2, "tp": 2}),
]


def collectives(cluster):
    def check():
        job = {"task": "collectives", "parallel": {"dp": 2}, "collectives": {"max_size": "4MiB"}}
        output = cluster.run(job).output
        results = json.loads((output / "collectives.json").read_text())["results"]
        rate = max(each["bus_bytes_per_second"] for each in results if each["collective"] == "all-reduce")
        return f"correct; all-reduce reaches {rate / 1e9:.2f} GB/s"

    yield "task: collectives, 2 ranks", check


def checks_against_transformers(cluster, cases):
    """Each case is a task (train, lora or generate), a family, a precision and a layout."""
    machine = cluster.machine
    data = machine.folder / "parity.uint16"

    @functools.cache
    def expected(family):
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, vocab_size=1001, bos_token_id=None, eos_token_id=None, **MODELS[family])
        AutoModelForCausalLM.from_config(config).save_pretrained(machine.folder / family)
        tokens = numpy.random.default_rng(0).zipf(1.3, 10_000) % config.vocab_size
        tokens.astype(numpy.uint16).tofile(data)
        samples = reference.stream_samples(tokens.tolist(), LENGTH)
        return reference.train(reference.load_model(machine.folder / family), samples, TRAIN)

    def job_for(family, precision, layout):
        return {"precision": precision, "parallel": layout, "model": {"path": str(machine.folder / family)}}

    def check_generation(family, precision, layout):
        expected(family)
        prompts = [list(range(length, 2 * length)) for length in (1, 7, 40, 90)]
        path = machine.folder / "prompts.jsonl"
        path.write_text("".join(json.dumps({"tokens": prompt}) + "\n" for prompt in prompts))
        task = {"task": "generate", "generate": {"prompts": str(path), "max_new_tokens": 16}}
        lines = json_lines(cluster.run(job_for(family, precision, layout) | task).output / "completions.jsonl")
        model = reference.load_model(machine.folder / family)
        ours, theirs = (
            [line["tokens"] for line in lines],
            [reference.greedy_tokens(model, each, 16) for each in prompts],
        )
        assert ours == theirs, f"the tokens are {ours}, not {theirs}"
        return "the greedy tokens are those of Transformers"

    def check(family, precision, layout):
        theirs = expected(family)
        settings = job_for(family, precision, layout) | {
            "data": {"train": str(data), "shuffle": False},
            "train": TRAIN,
            "monitoring": {"trace_steps": [4, 5]},
        }
        job = cluster.run(settings)
        if precision == "bf16":
            job.require_fused_attention()
        events = json.loads((job.output / "trace.json").read_text())["traceEvents"]
        updating = {event["pid"] for event in events if event["name"] == "update" and event["dur"] > 0}
        assert len(updating) == job.status()["world_size"], "the trace lacks a rank's update"
        keys = [key for key in ("loss", "grad_norm", "aux_loss") if key in theirs[0]]
        error = curves.require_close(job.metrics(), theirs, keys, precision)
        return f"loss and gradient norm within {error:.1e} of PyTorch's fp32"

    def check_lora(family, precision, layout):
        """The base is stored in bf16, so a job in fp32 widens it."""
        expected(family)
        folder = machine.folder / "-".join(map(str, ("lora", family, precision, *layout.values())))
        base, adapter = folder / "base", folder / "adapter"
        reference.load_model(machine.folder / family).bfloat16().save_pretrained(base)
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if "num_experts_per_tok" in MODELS[family] else "all-linear"
        make_adapter(base, {"r": 16, "lora_alpha": 32, "target_modules": targets}, adapter)
        samples = reference.stream_samples(numpy.fromfile(data, numpy.uint16).tolist(), LENGTH)
        theirs = reference.train(load_adapter(base, adapter), samples, TRAIN)
        settings = {"data": {"train": str(data), "shuffle": False}, "train": TRAIN}
        settings["model"] = {"path": str(base), "adapter": str(adapter)}
        job = cluster.run(job_for(family, precision, layout) | settings)
        error = curves.require_close(job.metrics(), theirs, ["loss", "grad_norm"], precision)
        return f"loss and gradient norm within {error:.1e} of PEFT's fp32"

    tasks = {
        "train": (check, "trains"),
        "lora": (check_lora, "trains with LoRA"),
        "generate": (check_generation, "generates"),
    }
    for task, family, precision, layout in cases:
        function, verb = tasks[task]
        where = ", ".join(f"{key} {value}" for key, value in layout.items()) or "one rank"
        name = f"{family} {verb} in {precision} at {where}"
        yield name, functools.partial(function, family, precision, layout)


def layouts(cluster):
    return checks_against_transformers(cluster, DENSE_CASES)


def experts(cluster):
    return checks_against_transformers(cluster, EXPERT_CASES)
