"""Fine-tuning SmolLM2 135M on chats of mixed length beside TRL, in fp32 on two cores. tlcoord has its defaults."""

import argparse
import json
import math
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import product
from huggingface_hub import snapshot_download
from report import fastest, medians, score
from workloads import KEEPS_FREED_MEMORY, descendants, memory_mib, peer_environment, running

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 8
STEPS = 4  # the first is a warm-up
# TRL's first configuration, and the changes to it that may make it faster.
CONFIGURATIONS = ({"examples_in_a_pass": 1}, [KEEPS_FREED_MEMORY, {"examples_in_a_pass": 4}])


def write_chats(path):
    """One exchange each, of 16 to 400 words. Short ones are the commonest, and the answer is the longer part."""
    words = [word for word in Path("/usr/share/common-licenses/GPL-3").read_text().split() if word.isalpha()]
    generator, chats = random.Random(0), []
    for _ in range(BATCH * STEPS):
        length = round(16 * 25 ** generator.random())
        start = generator.randrange(len(words) - length)
        middle = start + generator.randrange(length // 8, length // 2)
        question = {"role": "user", "content": " ".join(words[start:middle])}
        answer = {"role": "assistant", "content": " ".join(words[middle : start + length])}
        chats.append({"prompt": [question], "completion": [answer]})
    product.write_lines(path, chats)


def job_of(model, data, lora, steps):
    return {
        "resources": {"device": "cpu"},
        "model": {"path": model},
        "data": {"train": str(data), "shuffle": False},
        "lora": lora,
        "train": {"steps": steps, "global_batch_size": BATCH},
    }


def compare(model, data, lora, rounds):
    peaks, first_losses, tokens = {"ours": [], "theirs": []}, [], []

    def seconds_of(lines):
        first_losses.append(lines[0]["loss"])
        return lines[-1]["time"] - lines[0]["time"]

    def ours():
        with running(job_of(model, data, lora, 1_000_000) | {"fault_tolerance": {"grace_period": "0s"}}) as run:
            lines = run.lines(STEPS)
            peaks["ours"].append(sum(map(memory_mib, [run.process.pid, *descendants(run.process.pid)])))
        tokens.append(lines[-1]["tokens"] - lines[0]["tokens"])
        return seconds_of(lines)

    def theirs(configuration):
        with tempfile.NamedTemporaryFile() as metrics:
            case = {"model": model, "data": str(data), "lora": lora, "steps": STEPS, "batch": BATCH, "device": "cpu"}
            case |= configuration | {"metrics": metrics.name}
            command = [sys.executable, Path(product.__file__).with_name("trl_trainer.py"), json.dumps(case)]
            result = subprocess.run(command, env=peer_environment(case), capture_output=True, check=False)
            if result.returncode != 0:
                raise RuntimeError(f"TRL failed: {result.stderr.decode()}")
            lines = product.read_lines(metrics.name)
        peaks["theirs"].append(lines[-1]["peak_bytes"] / 2**20)
        return seconds_of(lines)

    own, rival = medians(rounds, ours, partial(theirs, fastest(theirs, *CONFIGURATIONS)))
    # TRL also counts the newline that follows an answer's end token.
    assert math.isclose(min(first_losses), max(first_losses), rel_tol=0.05), f"not the same work: {first_losses}"
    name = "LoRA" if lora else "full fine-tuning"
    score(f"Tokens/s, SmolLM2 chats, {name}", tokens[0] / own, tokens[0] / rival, least=2 if lora else 2.4)
    score(f"Peak MiB, SmolLM2 chats, {name}", max(peaks["ours"]), min(peaks["theirs"]), most=0.6 if lora else None)


def checkpoint_mib(model, data, lora):
    with tempfile.TemporaryDirectory() as folder:
        product.run(job_of(model, data, lora, 1), folder)
        return sum(path.stat().st_size for path in Path(folder, "out/checkpoints").rglob("*")) / 2**20


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench fine_tune", description=__doc__)
    parser.add_argument("--only", choices=("full", "lora", "checkpoint"))
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as data:
        write_chats(data.name)
        for name, lora in {"full": False, "lora": True}.items():
            if arguments.only in (None, name):
                compare(model, data.name, lora, arguments.rounds)
        if arguments.only in (None, "checkpoint"):
            sizes = [checkpoint_mib(model, data.name, lora) for lora in (True, False)]
            score("Checkpoint MiB, LoRA beside our full one", *sizes, most=0.04)


if __name__ == "__main__":
    main()
