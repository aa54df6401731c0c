"""Training beside PyTorch, in fp32 on two cores. The contenders take turns, and medians count."""

import argparse
from functools import partial

from report import medians, score
from workloads import GPT2_124M, SMALL, job_of, memory_mib, run_pytorch, running

MEDIUM = {"vocab_size": 8192, "n_positions": 256, "n_embd": 384, "n_layer": 6, "n_head": 6}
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


def qwen3(llama):
    return llama | {"model_type": "qwen3", "head_dim": llama["hidden_size"] // llama["num_attention_heads"]}


def with_experts(dense):
    """32 experts, of which the 4 active ones are as large as the dense MLP."""
    experts = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": dense["intermediate_size"] // 4}
    return {"config": dense | experts | {"model_type": "qwen3_moe"}, "dense": dense}


WARM_UP_STEPS = 2
MODELS = {
    "small": {"config": SMALL, "length": 128, "batch": 16, "steps": 40, "target": 1.6},
    "medium": {"config": MEDIUM, "length": 256, "batch": 4, "steps": 6, "target": 1.25},
    "124M": {"config": GPT2_124M, "length": 256, "batch": 4, "steps": 2, "target": 1.2},
    "llama": {"config": LLAMA, "length": 128, "batch": 16, "steps": 30, "target": 1.5},
    "moe": with_experts(qwen3(LLAMA)) | {"length": 128, "batch": 16, "steps": 30, "target": 2},
    "wider-moe": with_experts(qwen3(WIDER_LLAMA)) | {"length": 256, "batch": 16, "steps": 4, "target": 2},
}
# The layout, a rank's threads, and the peer's configurations, of which the best counts.
EAGER_OR_COMPILED = [{"compile": False}, {"compile": True}]
DATA_PARALLEL = {"1 rank × 2 threads": ({}, 2, EAGER_OR_COMPILED), "dp 2": ({"dp": 2}, 1, EAGER_OR_COMPILED)}
SHARDED = ({"dp": 2, "zero": 3}, 1, EAGER_OR_COMPILED)
MODEL_PARALLEL = {
    "tp 2": ({"tp": 2}, 1, EAGER_OR_COMPILED),
    "pp 2": ({"pp": 2}, 1, [{"micro_batches": count} for count in (4, 8)]),
}
# Transformers' third kind of experts, batched_mm, copies an expert's weights for each token, and is for decoding.
EXPERTS = [{"experts": "eager"}, {"experts": "grouped_mm"}]
COMPILED_EXPERTS = [{"experts": "grouped_mm", "compile": True}]


def compare(name, title, layout, threads, configurations, rounds):
    case = MODELS[name]
    peaks = {"ours": [], "theirs": []}

    def ours():
        shape = case["config"], case["length"], case["batch"]
        with running(job_of(*shape, parallel=layout, resources={"threads_per_rank": threads})) as run:
            seconds = run.step_seconds(WARM_UP_STEPS, case["steps"])
            peaks["ours"] += map(memory_mib, run.ranks())
        return seconds

    def theirs(configuration):
        settings = case | layout | configuration | {"steps": WARM_UP_STEPS + case["steps"]}
        result = run_pytorch("torch_trainer.py", settings, 2 // threads, threads)
        peaks["theirs"].append(result["peak_mib"])
        return result["seconds"][WARM_UP_STEPS:]

    seconds = medians(rounds, ours, *(partial(theirs, each) for each in configurations))
    rate, *rivals = (case["batch"] * case["length"] / each for each in seconds)
    score(f"Tokens/s, {name}, {title}", rate, max(rivals), least=1.5 if "zero" in layout else case["target"])
    if name == "124M" and not layout:
        score("Peak MiB, 124M, 1 rank", max(peaks["ours"]), min(peaks["theirs"]), most=0.85)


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
    compare(name, "1 rank × 2 threads, beside torch.compile", {}, 2, COMPILED_EXPERTS, rounds)
    case = MODELS[name]
    layouts = [(case["config"], layout) for layout in ({}, {"ep": 2}, {"dp": 2})]
    alone, with_ep, with_dp, dense = our_rates(case, rounds, *layouts, (case["dense"], {}))
    score(f"Tokens/s, {name}, 1 rank: beside our dense model of the same active size", alone, dense, least=0.75)
    score(f"Tokens/s, {name}: ep 2 beside our dp 2", with_ep, with_dp)


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench train", description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only-sharded", action="store_true", help="only ZeRO-3, beside FSDP2 and beside ZeRO-0")
    arguments = parser.parse_args()
    for name in arguments.model or MODELS:
        if "dense" in MODELS[name]:
            if not arguments.only_sharded:
                compare_experts(name, arguments.rounds)
            continue
        ways = MODEL_PARALLEL if name == "llama" else DATA_PARALLEL
        for title, way in () if arguments.only_sharded else ways.items():
            compare(name, title, *way, arguments.rounds)
        if name != "llama":
            compare(name, "dp 2, zero 3 beside FSDP2", *SHARDED, arguments.rounds)
        if name == "124M":
            compare_zero_stages(arguments.rounds)


if __name__ == "__main__":
    main()
