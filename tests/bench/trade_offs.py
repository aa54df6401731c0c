"""What each way of trading memory, communication and time does, in fp32 on two cores."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from product import TLCOORD, plan, read_lines
from report import medians, row, table
from workloads import GPT2_124M, MIB, SMALL, job_of, memory_mib, running

CODECS = {
    "none": {"type": "none"},
    "bf16": {"type": "bf16"},
    "quantize, 8 bits": {"type": "quantize"},
    "quantize, 1 bit": {"type": "quantize", "bits": 1},
    "top_k": {"type": "top_k"},
    "power_sgd": {"type": "power_sgd"},
}


def memory(_):
    cases = {each: {"memory": {"strategy": each}} for each in ("basic", "standard", "aggressive", "extreme")}
    cases["basic, offload: disk"] = {"memory": {"offload": "disk"}}
    table("GPT-2 124M", "Planned MiB", "Peak MiB", "Peak over plan", "Seconds a step")
    for name, sections in cases.items():
        job = job_of(GPT2_124M, 256, 4, **sections)
        planned = plan(job)["ranks"][0]["memory"]["total"] / MIB
        with running(job) as run:
            seconds = median(run.step_seconds(1, 2))
            peak = max(map(memory_mib, run.ranks()))
        row(name, f"{planned:,.0f}", f"{peak:,.0f}", f"{peak / planned - 1:.1%}", f"{seconds:.2f}")


def sharding(_):
    layouts = [{"dp": 4, "zero": zero} for zero in range(4)] + [{"dp": 4, "zero": 3, "zero_group": 2}]
    layouts += [{}, {"cp": 4}, *({"tp": 4, "sequence_parallel": is_on} for is_on in (False, True))]
    cases = [(GPT2_124M | {"vocab_size": 8192}, each) for each in layouts]
    cases += [(GPT2_124M, {"dp": 4, "zero": zero}) for zero in (0, 3)]
    table("Layout", "Vocabulary", "Model state MiB", "Activations MiB", "Peak MiB", "Peak over plan")
    for config, layout in cases:
        job = job_of(config, 512, layout.get("dp", 1), parallel=layout)
        planned = {part: size / MIB for part, size in plan(job)["ranks"][0]["memory"].items()}
        with running(job) as run:
            run.lines(2)
            peak = max(map(memory_mib, run.ranks()))
        figures = (
            config.get("vocab_size", 50257),
            planned["total"] - planned["activations"],
            planned["activations"],
            peak,
        )
        row(json.dumps(layout), *(f"{each:,.0f}" for each in figures), f"{peak / planned['total'] - 1:.1%}")


def gathers(_):
    """How much of ZeRO-3's collectives a trace shows beside the model's passes."""
    with tempfile.TemporaryDirectory() as folder:
        job = job_of(GPT2_124M, 256, 4, 2, parallel={"dp": 2, "zero": 3}, monitoring={"trace_steps": [2, 2]})
        Path(folder, "job.json").write_text(json.dumps(job | {"output": "out"}))
        subprocess.run([TLCOORD, "run", Path(folder, "job.json")], capture_output=True, check=True)
        events = json.loads(Path(folder, "out/trace.json").read_text())["traceEvents"]

    def spans(*names):
        return [
            (e["ts"], e["ts"] + e["dur"])
            for e in events
            if e["ph"] == "X" and e["pid"] == 0 and e["name"].startswith(names)
        ]

    passes = spans("forward", "backward")
    table("Collective", "Calls", "Total ms", "Beside a pass", "Exposed ms", "Passes ms")
    for name in ("dp all-gather", "dp reduce-scatter"):
        calls = spans(name)
        total = sum(end - begin for begin, end in calls)
        hidden = sum(max(0, min(a[1], b[1]) - max(a[0], b[0])) for a in calls for b in passes)
        busy = sum(end - begin for begin, end in passes)
        row(
            name,
            str(len(calls)),
            f"{total / 1e3:.0f}",
            f"{hidden / total:.0%}",
            f"{(total - hidden) / 1e3:.0f}",
            f"{busy / 1e3:.0f}",
        )


def bytes_on_loopback(job):
    """By the kernel's count, in a network namespace that carries nothing else."""
    script = 'ip link set lo up; "$@" >&2; grep lo: /proc/net/dev'
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.json")
        path.write_text(json.dumps(job))
        command = ["unshare", "--map-root-user", "--net", "sh", "-ec", script, "-", TLCOORD, "run", path]
        return int(subprocess.run(command, capture_output=True, check=True).stdout.split(b":")[1].split()[0])


def wire(_):
    def bytes_a_step(dp, codec):
        sections = {"parallel": {"dp": dp}, "communication": {"backend": "gloo", "compression": codec}}
        short, long = (
            bytes_on_loopback(job_of(SMALL | {"n_embd": 512}, 16, 4, steps, **sections)) for steps in (2, 12)
        )
        return (long - short) / 10 / dp

    table("Codec", "MiB a rank sends in a step, dp 2", "Ratio", "At dp 4", "Ratio")
    exact = None
    for name, codec in CODECS.items():
        sent = [bytes_a_step(dp, codec) for dp in (2, 4)]
        exact = exact or sent
        row(name, *(f"{ours / MIB:.2f} | {whole / ours:.1f}" for ours, whole in zip(sent, exact, strict=True)))


def train_on_text(path, example, *settings):
    """Runs one of examples/ on the first 90% of the text, and returns its metrics."""
    text = path.read_bytes()
    cut = len(text) * 9 // 10
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.txt").write_bytes(text[:cut])
        Path(folder, "validation.txt").write_bytes(text[cut:])
        Path(folder, "job.yaml").write_text((TLCOORD.parents[2] / "examples" / example).read_text())
        flags = [word for setting in settings for word in ("--set", setting)]
        subprocess.run([TLCOORD, "run", Path(folder, "job.yaml"), *flags], capture_output=True, check=True)
        return read_lines(Path(folder, "runs/job/metrics.jsonl"))


def loss(arguments):
    table("Codec", "Validation loss", "Over exact")
    exact = None
    for name, codec in CODECS.items():
        settings = ["parallel.dp=2", f"communication.compression={json.dumps(codec)}"]
        final = train_on_text(arguments.text, "shakespeare.yaml", *settings)[-1]["validation_loss"]
        exact = exact or final
        row(name, f"{final:.4f}", f"{final / exact - 1:+.2%}")


def experts(arguments):
    """The loads are medians over the last tenth of the steps."""
    table("Model", "Validation loss", "Idlest expert's load", "Busiest expert's load")
    for coefficient in (0.02, 0.001, 0):
        lines = train_on_text(arguments.text, "experts.yaml", f"train.router_aux_loss={coefficient}")
        loads = (median(line[f"{end}_expert_load"] for line in lines[-len(lines) // 10 :]) for end in ("min", "max"))
        row(f"router_aux_loss {coefficient}", f"{lines[-1]['validation_loss']:.4f}", *(f"{each:.2f}" for each in loads))
    dense = train_on_text(
        arguments.text, "experts.yaml", "model.config.mlp_only_layers=[0, 1, 2, 3]", "train.router_aux_loss=null"
    )
    row("dense, of the same active size", f"{dense[-1]['validation_loss']:.4f}", "", "")


def batching(_):
    def tokens_a_second(enabled):
        job = job_of(SMALL, 128, 16, train={"dynamic_batching": {"enabled": enabled, "every": 10}}, parallel={"dp": 2})
        cores = sorted(os.sched_getaffinity(0))[:2]
        with running(job | {"resources": {"device": "cpu", "threads_per_rank": 1}}) as run:
            run.lines(1)
            for core, rank in zip(cores, run.ranks(), strict=True):
                for thread in os.listdir(f"/proc/{rank}/task"):
                    os.sched_setaffinity(int(thread), {core})
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
                try:
                    os.sched_setaffinity(rival.pid, {cores[1]})
                    return 16 * 128 / median(run.step_seconds(60, 30))
                finally:
                    rival.kill()

    fixed, dynamic = medians(3, partial(tokens_a_second, False), partial(tokens_a_second, True))
    table("One of two replicas shares its core", "Tokens a second", "Ratio")
    row("even shares", f"{fixed:,.0f}", "")
    row("dynamic batching", f"{dynamic:,.0f}", f"{dynamic / fixed:.2f}")


def llama(layers, hidden_size, vocabulary):
    sizes = {"hidden_size": hidden_size, "intermediate_size": 3 * hidden_size, "num_hidden_layers": layers}
    return {"model_type": "llama", "vocab_size": vocabulary, "num_attention_heads": 4, "num_key_value_heads": 2} | sizes


# The cost model's rates were fitted to GPT-2 models of other sizes.
SHAPES = {
    "6 layers of 192, batch 8 × 96": (llama(6, 192, 2048), 96, 8),
    "4 layers of 640, batch 2 × 48": (llama(4, 640, 512), 48, 2),
    "4 layers of 128, batch 1 × 2,048": (llama(4, 128, 256), 2048, 1),
    "4 layers of 256, batch 5 × 160": (llama(4, 256, 4096), 160, 5),
}
LAYOUTS = [
    *({axis: 2, "zero": zero} for axis in ("dp", "cp") for zero in (0, 1, 3)),
    *({"tp": 2, "sequence_parallel": is_on} for is_on in (False, True)),
    *({"pp": 2, "schedule": each} for each in ("1f1b", "zero_bubble", "interleaved")),
]


def describe(job):
    settled = plan(job)
    axis = next(each for each in ("dp", "tp", "pp", "cp") if settled[each] > 1)
    details = {"tp": "SP" if settled["sequence_parallel"] else "no SP", "pp": settled["schedule"]}
    return (
        f"{axis} 2, {details.get(axis, 'zero ' + str(settled['zero']))}, micro-batches of {settled['micro_batch_size']}"
    )


def step_ms(job):
    with running(job) as run:
        return [1e3 * seconds for seconds in run.step_seconds(1, 5)]


def planner(arguments):
    table("Shape", "Chosen", "Predicted ms", "Measured ms", "Best measured", "Its ms", "Chosen over best")
    for name, shape in SHAPES.items():
        two = {"world_size": 2, "threads_per_rank": 1}
        auto = job_of(*shape, parallel="auto", resources=two)
        rivals = [
            job_of(*shape, train={"micro_batch_size": size}, parallel=layout, resources=two)
            for layout in LAYOUTS
            for size in (1, 2, 8)
            if layout.get("dp", 1) <= shape[2]
        ]
        jobs = {describe(job): job for job in (*rivals, auto)}
        ms = dict(zip(jobs, medians(3, *(partial(step_ms, job) for job in jobs.values())), strict=True))
        predicted = {layout: 1e3 * plan(job)["step_seconds"] for layout, job in jobs.items()}
        for layout in jobs if arguments.verbose else ():
            row("", layout, f"{predicted[layout]:.1f}", f"{ms[layout]:.1f}")
        ours, best = describe(auto), min(ms, key=ms.get)
        gap = f"{ms[ours] / ms[best] - 1:.1%}"
        row(name, ours, f"{predicted[ours]:.0f}", f"{ms[ours]:.0f}", best, f"{ms[best]:.0f}", gap)


def main():
    parts = {part.__name__: part for part in (memory, sharding, gathers, wire, batching, planner, loss, experts)}
    parser = argparse.ArgumentParser(prog="scripts/bench trade_offs", description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="default: all; loss and experts need a text")
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare, for the codecs' loss and the experts' balance")
    parser.add_argument("--verbose", action="store_true", help="show every layout that the planner is compared with")
    arguments = parser.parse_args()
    on_text = {"loss", "experts"}
    names = arguments.only or [name for name in parts if name not in on_text or arguments.text]
    if on_text.intersection(names) and not arguments.text:
        parser.error("loss and experts need --text")
    for name in names:
        parts[name](arguments)


if __name__ == "__main__":
    main()
