"""Training beside PyTorch, on two cores. The contenders take turns, and medians count."""

import argparse
import statistics
from functools import partial

from processor import has_bf16_instructions, peak_gflops, training_flops_per_token
from report import fastest, medians, note, number, score
from workloads import GPT2_124M, KEEPS_FREED_MEMORY, SMALL, job_of, memory_mib, run_pytorch, running

LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
WIDER_LLAMA = LLAMA | {
    "hidden_size": 384,
    "intermediate_size": 768,
    "num_attention_heads": 6,
    "max_position_embeddings": 256,
}
SMOLLM2_135M = LLAMA | {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
# No side is a multiple of the kernels' tiles. Do not tune for it.
ODD_LLAMA = LLAMA | {
    "vocab_size": 5003,
    "hidden_size": 440,
    "intermediate_size": 1180,
    "num_hidden_layers": 5,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "max_position_embeddings": 203,
}


def qwen3(llama):
    return llama | {"model_type": "qwen3", "head_dim": llama["hidden_size"] // llama["num_attention_heads"]}


def with_experts(dense):
    """32 experts, of which the 4 active ones are as large as the dense MLP."""
    experts = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": dense["intermediate_size"] // 4}
    return {"config": dense | experts | {"model_type": "qwen3_moe"}, "dense": dense}


WARM_UP_STEPS = 2
# A model with a `share` of the peak FMA rate meets its target by reaching either.
LARGE = {"length": 256, "batch": 4, "target": 1.6, "share": 0.85}
MODELS = {
    "small": {"config": SMALL, "length": 128, "batch": 16, "steps": 40, "target": 1.9},
    "odd": LARGE | {"config": ODD_LLAMA, "length": 203, "batch": 6, "steps": 6},
    "124M": LARGE | {"config": GPT2_124M, "steps": 2},
    "smollm2": LARGE | {"config": SMOLLM2_135M, "steps": 2},
    "llama": {"config": LLAMA, "length": 128, "batch": 16, "steps": 30, "target": 1.5},
    "moe": with_experts(qwen3(LLAMA)) | {"length": 128, "batch": 16, "steps": 30, "target": 2},
    "wider-moe": with_experts(qwen3(WIDER_LLAMA)) | {"length": 256, "batch": 16, "steps": 4, "target": 2},
}
# A peer is a configuration, and the changes to it that may make it faster.
EAGER_OR_COMPILED = (KEEPS_FREED_MEMORY, [{"compile": True}])
MKL_OR_ONEDNN = (KEEPS_FREED_MEMORY, [{"onednn": True}, {"compile": True}])
# Under autocast the matmuls are oneDNN's anyway.
AUTOCAST = (KEEPS_FREED_MEMORY | {"precision": "bf16"}, [{"compile": True}])
# Transformers' third kind of experts, batched_mm, copies an expert's weights for each token, and is for decoding.
EXPERTS = (KEEPS_FREED_MEMORY | {"experts": "eager"}, [{"experts": "grouped_mm"}, {"compile": True}])
# The layout, a rank's threads, and the peer.
ONE_RANK = {"1 rank × 2 threads": ({}, 2, MKL_OR_ONEDNN)}
DATA_PARALLEL = ONE_RANK | {"dp 2": ({"dp": 2}, 1, MKL_OR_ONEDNN)}
SHARDED = ({"dp": 2, "zero": 3}, 1, EAGER_OR_COMPILED)
MODEL_PARALLEL = {
    "tp 2": ({"tp": 2}, 1, EAGER_OR_COMPILED),
    "pp 2": ({"pp": 2}, 1, (KEEPS_FREED_MEMORY | {"micro_batches": 4}, [{"micro_batches": 8}])),
}


class Contest:
    """One model in one layout. `ours` and `theirs` run it once, and return the seconds of its steps."""

    def __init__(self, case, layout, threads):
        self.case, self.layout, self.threads = case, layout, threads
        self.our_peaks, self.their_peaks = [], []

    def ours(self, precision="fp32"):
        shape = self.case["config"], self.case["length"], self.case["batch"]
        job = job_of(*shape, precision=precision, parallel=self.layout, resources={"threads_per_rank": self.threads})
        with running(job) as run:
            seconds = run.step_seconds(WARM_UP_STEPS, self.case["steps"])
            self.our_peaks += map(memory_mib, run.ranks())
        return seconds

    def theirs(self, configuration):
        settings = self.case | self.layout | configuration | {"steps": WARM_UP_STEPS + self.case["steps"]}
        result = run_pytorch("torch_trainer.py", settings, 2 // self.threads, self.threads)
        self.their_peaks.append(result["peak_mib"])
        return result["seconds"][WARM_UP_STEPS:]

    def best_of(self, peer):
        return partial(self.theirs, fastest(lambda each: statistics.median(self.theirs(each)), *peer))

    def rate(self, seconds):
        return self.case["batch"] * self.case["length"] / seconds


def compare(name, title, layout, threads, peer, rounds):
    case = MODELS[name]
    contest = Contest(case, layout, threads)
    *seconds, peak = medians(rounds, contest.ours, contest.best_of(peer), peak_gflops)
    ours, theirs = map(contest.rate, seconds)
    if "zero" in layout or "dense" in case:
        score(f"Tokens/s, {name}, {title}", ours, theirs, least=1.5 if "zero" in layout else case["target"])
        return
    gflops = ours * training_flops_per_token(case["config"], case["length"]) / 1e9
    is_near_peak = "share" in case and gflops >= case["share"] * peak
    is_far_ahead = ours >= case["target"] * theirs
    score(f"Tokens/s, {name}, {title}", ours, theirs, least=None if is_near_peak else case["target"])
    share = None if is_far_ahead and not is_near_peak else case.get("share")
    score(f"GFLOP/s, {name}, {title}: beside the peak FMA rate", gflops, peak, least=share)
    if name == "124M" and not layout:
        contest.theirs({})  # keeping freed memory would raise the peer's peak
        score("Peak MiB, 124M, 1 rank", max(contest.our_peaks), min(contest.their_peaks), most=0.85)


def compare_bf16(name, rounds):
    """Without instructions for bf16, PyTorch emulates its matmuls, and beating that says nothing."""
    contest = Contest(MODELS[name], {}, 2)
    peers = [contest.best_of(AUTOCAST)] if has_bf16_instructions() else []
    bf16, fp32, *autocast = map(contest.rate, medians(rounds, partial(contest.ours, "bf16"), contest.ours, *peers))
    score(f"Tokens/s, {name}, bf16: beside our fp32", bf16, fp32, least=1.5 if peers else 1)
    work = f"Tokens/s, {name}, bf16: beside PyTorch under autocast"
    if peers:
        score(work, bf16, autocast[0], least=1.3)
    else:
        note(work, number(bf16), "not run", "", "this processor has neither AVX-512 BF16 nor AMX")


def our_rates(case, rounds, *variants):
    """Each variant is a config and a layout."""

    def seconds_of(config, layout):
        with running(job_of(config, case["length"], case["batch"], parallel=layout)) as run:
            return run.step_seconds(WARM_UP_STEPS, case["steps"])

    seconds = medians(rounds, *(partial(seconds_of, *variant) for variant in variants))
    return [case["batch"] * case["length"] / each for each in seconds]


def compare_zero_stages(rounds):
    rates = our_rates(MODELS["124M"], rounds, *((GPT2_124M, {"dp": 2, "zero": zero}) for zero in (3, 0)))
    score("Tokens/s, 124M, dp 2: zero 3 beside our zero 0", *rates, least=0.9)


def compare_experts(name, rounds):
    compare(name, "1 rank × 2 threads", {}, 2, EXPERTS, rounds)
    case = MODELS[name]
    layouts = [(case["config"], layout) for layout in ({}, {"ep": 2}, {"dp": 2})]
    alone, with_ep, with_dp, dense = our_rates(case, rounds, *layouts, (case["dense"], {}))
    score(f"Tokens/s, {name}, 1 rank: beside our dense model of the same active size", alone, dense, least=0.75)
    score(f"Tokens/s, {name}: ep 2 beside our dp 2", with_ep, with_dp)


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench train", description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only-sharded", action="store_true", help="only ZeRO-3, beside FSDP2 and beside ZeRO-0")
    arguments = parser.parse_args()
    for name in arguments.model or MODELS:
        if "dense" in MODELS[name]:
            if not arguments.only_sharded:
                compare_experts(name, arguments.rounds)
            continue
        ways = {"small": DATA_PARALLEL, "llama": MODEL_PARALLEL}.get(name, ONE_RANK)
        for title, way in () if arguments.only_sharded else ways.items():
            compare(name, title, *way, arguments.rounds)
        if not arguments.only_sharded and name != "llama":
            compare_bf16(name, arguments.rounds)
        if "model_type" not in MODELS[name]["config"]:  # a GPT-2
            compare(name, "dp 2, zero 3 beside FSDP2", *SHARDED, arguments.rounds)
        if name == "124M":
            compare_zero_stages(arguments.rounds)


if __name__ == "__main__":
    main()
