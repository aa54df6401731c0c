"""Very long sequences, and examples of uneven length. Times are reported, and never fail a check."""

import dataclasses
import functools
import json
import random
import statistics

import curves
import main_job
import workloads
from cluster import changed

LONG_STEPS = 6


def long(cluster):
    machine = cluster.machine
    workload = dataclasses.replace(workloads.LLAMA_1B, sequence_length=32768, batch=1).sized_for(machine)

    def train(**settings):
        job, lines = cluster.run_steps(changed(workload.job(machine), train=settings), LONG_STEPS)
        job.require_fused_attention()
        return lines

    deterministic = functools.cache(train)

    def planned():
        plan = cluster.plan(changed(workload.job(machine), train={"steps": LONG_STEPS}))
        assert plan.get("attention") == "fused", f"the plan's attention is {plan.get('attention')}"
        return f"fused attention, memory strategy {plan['memory_strategy']}, {plan['step_seconds']:.2f} s a step"

    def rate_of(lines):
        return f"{curves.tokens_per_second(lines, workload.tokens_per_step):,.0f} tokens/s"

    def repeats():
        curves.require_same_bits(train(), deterministic())
        return f"the same bits in {LONG_STEPS} steps"

    def faster():
        lines = train(deterministic=False)
        error = curves.require_close(lines[:1], deterministic()[:1], ["loss", "grad_norm"], "bf16")
        return f"{rate_of(lines)}; step 1 is within {error:.1e} of the deterministic one"

    name = f"{workload.name} at {workload.sequence_length:,} tokens"
    yield f"{name}: the plan", planned
    yield f"{name}: deterministic", lambda: rate_of(deterministic())
    yield f"{name}: deterministic, again", repeats
    yield f"{name}: deterministic: false", faster


def uneven_examples(machine, count, longest):
    """Cuts prompts and completions from the text, and returns a job's `data` section. Short ones are the commonest."""
    with machine.text.open(encoding="utf-8-sig") as file:
        text = file.read(1 << 20).encode("ascii", "replace").decode()  # so that a character is one token
    generator, path = random.Random(0), machine.folder / f"examples-{count}-{longest}.jsonl"
    with path.open("w") as file:
        for _ in range(count):
            length = round(8 * (longest / 8) ** generator.random())
            start = generator.randrange(len(text) - length)
            middle = start + generator.randrange(1, length // 2)
            print(json.dumps({"prompt": text[start:middle], "completion": text[middle : start + length]}), file=file)
    return {"train": str(path), "format": "jsonl", "tokenizer": "bytes", "shuffle": False, "sequence_length": longest}


def uneven(cluster):
    machine = cluster.machine
    workload = dataclasses.replace(workloads.QWEN_05B, batch=8).sized_for(machine)
    epoch_steps = 100 if machine.is_real else 10

    def matches():
        job = main_job.llama_job(machine)
        count = job["train"]["steps"] * job["train"]["global_batch_size"]
        job["data"] = uneven_examples(machine, count, job["data"]["sequence_length"])
        return main_job.require_pytorch_curve(machine, job, cluster.run(job).metrics())

    def never_stalls():
        data = uneven_examples(machine, epoch_steps * workload.batch, workload.sequence_length)
        job, lines = cluster.run_steps(workload.job(machine) | {"data": data}, 2 * epoch_steps)
        job.require_fused_attention()
        curves.require_learning(lines)
        seconds = curves.seconds_between(lines)  # of steps 2, 3, ...
        slowest, median = max(seconds), statistics.median(seconds)
        # A long batch is slow anyway. The second epoch repeats the batches, so a step that compiled stands out there.
        excess = max(first - second for first, second in zip(seconds, seconds[epoch_steps:], strict=False))
        return (
            f"step 1 ended {lines[0]['time'] - job.submitted_at:.1f} s after the submit; the slowest of the next "
            f"{len(seconds)} took {1000 * slowest:.0f} ms, {slowest / median:.1f} × the median; a new batch took at "
            f"most {1000 * excess:.0f} ms longer than its repeat"
        )

    yield "a small Llama on uneven examples matches PyTorch", matches
    yield f"{workload.name} on examples of 8 to {workload.sequence_length:,} tokens", never_stalls
