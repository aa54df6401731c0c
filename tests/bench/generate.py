"""New tokens a second on two cores: beside Transformers' `generate` in fp32, and beside llama.cpp at 16 bits.

The contenders take turns, and medians are shown. All are timed from the prompts' first pass to the last token.
"""

import argparse
import ctypes
import json
import random
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import llama_cpp
import reference
import torch
from product import read_lines, run, write_lines
from report import fastest, medians, score
from transformers import AutoTokenizer

MODELS = {"gpt2": reference.GPT2, "smollm2": reference.SMOLLM2}
NEW_TOKENS = 64


def rate_of_tlcoord(path, prompts, precision="fp32"):
    with tempfile.TemporaryDirectory() as folder:
        write_lines(Path(folder, "prompts.jsonl"), [{"tokens": prompt} for prompt in prompts])
        generate = {"prompts": "prompts.jsonl", "max_new_tokens": NEW_TOKENS}
        job = {"task": "generate", "resources": {"threads_per_rank": 2}, "model": {"path": path}, "generate": generate}
        job["precision"] = precision
        seconds = float(re.search(r"new tokens in ([\d.]+) s", run(job, folder))[1])
        return sum(len(line["tokens"]) for line in read_lines(Path(folder, "out/completions.jsonl"))) / seconds


def rate_of_transformers(model, prompts):
    """Its tokens count even after a sequence's end."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    start = time.perf_counter()
    with torch.inference_mode():
        result = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=NEW_TOKENS, pad_token_id=0)
    return result[:, longest:].numel() / (time.perf_counter() - start)


def without_end_token(path, folder):
    """The model at `path`, whose completions all have their full length."""
    config = json.loads(Path(path, "config.json").read_text())
    Path(folder, "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
    Path(folder, "model.safetensors").symlink_to(Path(path, "model.safetensors"))
    return folder


def compare_with_transformers(name, path, model, text, rounds):
    generator = random.Random(0)
    for lengths in ([32], [generator.randint(8, 128) for _ in range(32)]):
        prompts = [text[1000 + 128 * index :][:length] for index, length in enumerate(lengths)]
        contenders = partial(rate_of_tlcoord, path, prompts), partial(rate_of_transformers, model, prompts)
        score(f"New tokens/s, {name}, batch of {len(prompts)}", *medians(rounds, *contenders), least=1.5)


def compare_with_llama_cpp(name, path, model, text, program, rounds):
    """Its benchmark takes prompts of one length, and never ends a sequence early."""
    with tempfile.TemporaryDirectory() as folder:
        for dtype in llama_cpp.DTYPES:
            llama_cpp.write_gguf(model, dtype, Path(folder, f"{dtype}.gguf"))
        endless = without_end_token(path, folder)
        for count, length, target in ((1, 32, 1), (32, 64, 1.3)):
            seconds_of = partial(llama_cpp.seconds_to_generate, program, folder, count, length, NEW_TOKENS)
            best = fastest(seconds_of, *llama_cpp.CONFIGURATIONS)
            prompts = [text[1000 + 128 * index :][:length] for index in range(count)]
            ours, seconds = medians(
                rounds, partial(rate_of_tlcoord, endless, prompts, "bf16"), partial(seconds_of, best)
            )
            work = f"New tokens/s, {name}, batch of {count}, 16 bits: beside llama.cpp"
            score(work, ours, count * NEW_TOKENS / seconds, least=target)


def keep_freed_memory():
    """Tunes glibc for Transformers, which runs in this process, as `peer_environment` does for other peers."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(mmap_max, 0)


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench generate", description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["transformers", "llama.cpp"], help="default: both peers")
    parser.add_argument(
        "--llama-cpp",
        default="llama-batched-bench",
        metavar="PROGRAM",
        help="your own build of llama-batched-bench. The default is conda-forge's, whose kernels do not use AVX2",
    )
    arguments = parser.parse_args()
    torch.set_num_threads(2)
    keep_freed_memory()

    for name in arguments.model or MODELS:
        path = reference.download(MODELS[name])
        model = reference.load_model(path)
        text = AutoTokenizer.from_pretrained(path).encode(Path("/usr/share/common-licenses/GPL-3").read_text())
        if arguments.only != "llama.cpp":
            compare_with_transformers(name, path, model, text, arguments.rounds)
        if arguments.only != "transformers":
            compare_with_llama_cpp(name, path, model, text, arguments.llama_cpp, arguments.rounds)


if __name__ == "__main__":
    main()
