"""LoRA on examples of uneven length, beside TRL. A ratio is reported, and never fails a check."""

import functools

import curves
import sequences
import torch
import workloads
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

STEPS = 12


def write_model(folder, config):
    """Random weights in bf16, and a tokenizer with a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(folder)
    torch.manual_seed(0)
    settings = config | {"vocab_size": max(config["vocab_size"], 320), "eos_token_id": len(alphabet)}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.bfloat16).save_pretrained(folder)


def checks(cluster):
    machine = cluster.machine
    workload = workloads.LLAMA_1B.sized_for(machine)
    model = machine.folder / "base"
    data = sequences.uneven_examples(machine, STEPS * workload.batch, min(workload.sequence_length, 2048))["train"]

    @functools.cache
    def ours():
        write_model(model, workload.config)
        job = {"model": {"path": str(model)}, "data": {"train": data, "shuffle": False}, "lora": True}
        job, lines = cluster.run_steps(job | {"train": {"global_batch_size": workload.batch}}, STEPS)
        job.require_fused_attention()
        return lines

    def rate_of(lines):
        """The first two steps are a warm-up."""
        return (ours()[-1]["tokens"] - ours()[1]["tokens"]) / (lines[-1]["time"] - lines[1]["time"])

    def theirs(examples_in_a_pass):
        case = {"model": str(model), "data": data, "lora": True, "steps": STEPS, "batch": workload.batch}
        own_rate = rate_of(ours())
        name = f"trl-{examples_in_a_pass}"
        lines = machine.run_torch(name, "trl_trainer.py", case | {"examples_in_a_pass": examples_in_a_pass})
        # The two draw other adapters, but those start as no change.
        error = curves.require_close(ours()[:1], lines[:1], ["loss"], "bf16")
        return (
            f"{rate_of(lines):,.0f} tokens/s in {lines[-1]['peak_bytes'] / 2**30:.1f} GiB; tlcoord is "
            f"{own_rate / rate_of(lines):.2f} × that, and its first loss is within {error:.1e}"
        )

    yield f"{workload.name}: LoRA", lambda: f"{rate_of(ours()):,.0f} tokens/s"
    for count in (1, 4):
        yield f"{workload.name}: TRL with {count} in a pass", functools.partial(theirs, count)
