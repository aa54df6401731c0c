"""Tokens a second on one GPU, beside PyTorch. A ratio is reported, and never fails a check."""

import dataclasses
import functools

import curves
import workloads
from cluster import changed

STEPS = 30


def compare(cluster, workload, peer_micro_batches, with_eager):
    machine = cluster.machine
    workload = workload.sized_for(machine)
    our_rates = {}

    def ours(name, train):
        job, lines = cluster.run_steps(changed(workload.job(machine), train=train), STEPS)
        job.require_fused_attention()
        curves.require_learning(lines)
        our_rates[name] = curves.tokens_per_second(lines, workload.tokens_per_step)
        return f"{our_rates[name]:,.0f} tokens/s, at {workload.batch} × {workload.sequence_length} tokens a step"

    def theirs(name, compiled):
        case = {"config": workload.config, "sequence_length": workload.sequence_length, "batch": workload.batch}
        case |= {"micro_batches": peer_micro_batches, "steps": STEPS, "compile": compiled}
        # Compiling can take minutes, so PyTorch goes last and may use all the time that the stage has left.
        lines = machine.run_torch(name, "torch_gpt.py", case, seconds=None)
        rate = curves.tokens_per_second(lines, workload.tokens_per_step)
        ratios = [f"{contender} is {our_rate / rate:.2f} × that" for contender, our_rate in our_rates.items()]
        return "; ".join([f"{rate:,.0f} tokens/s", *ratios])

    for name, train in {"tlcoord": {}, "tlcoord with deterministic: false": {"deterministic": False}}.items():
        yield f"{workload.name}: {name}", functools.partial(ours, name, train)
    if with_eager:
        yield f"{workload.name}: PyTorch eager", lambda: theirs("eager", compiled=False)
    yield f"{workload.name}: torch.compile", lambda: theirs("compiled", compiled=True)


def gpt2(cluster):
    return compare(cluster, workloads.GPT2_124M, peer_micro_batches=1, with_eager=True)


# PyTorch keeps every activation and the logits, so it takes 16,384 tokens at a time to stay within 80 GB.
def qwen(cluster):
    return compare(cluster, workloads.QWEN_05B, peer_micro_batches=4, with_eager=False)


def llama(cluster):
    return compare(cluster, workloads.LLAMA_1B, peer_micro_batches=4, with_eager=False)


def experts(cluster):
    """Some layers of Qwen3-30B-A3B, beside our own dense model of the same active size."""
    sparse = workloads.QWEN3_30B_LAYERS.sized_for(cluster.machine)
    config = sparse.config
    dense_config = {key: value for key, value in config.items() if key not in workloads.EXPERT_KEYS}
    active_size = config["num_experts_per_tok"] * config["moe_intermediate_size"]
    dense = dataclasses.replace(sparse, config=dense_config | {"model_type": "qwen3", "intermediate_size": active_size})

    def train(workload):
        job, lines = cluster.run_steps(workload.job(cluster.machine), STEPS)
        job.require_fused_attention()
        curves.require_learning(lines)
        return lines, curves.tokens_per_second(lines, workload.tokens_per_step)

    def check():
        (lines, rate), (again, _), (_, dense_rate) = train(sparse), train(sparse), train(dense)
        curves.require_same_bits(again[: len(lines)], lines)
        return f"{rate:,.0f} tokens/s, {rate / dense_rate:.2f} × the dense model's; a second run has the same bits"

    yield sparse.name, check
