"""New tokens a second beside Transformers' `generate`: greedy, in fp32, on two cores.

The contenders take turns, and medians are shown. Both are timed from the prompts' first pass to the last token.
"""

import argparse
import random
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import reference
import torch
from product import read_lines, run, write_lines
from report import medians, score
from transformers import AutoTokenizer

MODELS = {"gpt2": reference.GPT2, "smollm2": reference.SMOLLM2}
NEW_TOKENS = 64


def rate_of_tlcoord(path, prompts):
    with tempfile.TemporaryDirectory() as folder:
        write_lines(Path(folder, "prompts.jsonl"), [{"tokens": prompt} for prompt in prompts])
        generate = {"prompts": "prompts.jsonl", "max_new_tokens": NEW_TOKENS}
        job = {"task": "generate", "resources": {"threads_per_rank": 2}, "model": {"path": path}, "generate": generate}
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


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench generate", description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(2)

    for name in arguments.model or MODELS:
        path = reference.download(MODELS[name])
        model = reference.load_model(path)
        text = AutoTokenizer.from_pretrained(path).encode(Path("/usr/share/common-licenses/GPL-3").read_text())
        generator = random.Random(0)
        for lengths in ([32], [generator.randint(8, 128) for _ in range(32)]):
            prompts = [text[1000 + 128 * index :][:length] for index, length in enumerate(lengths)]
            contenders = partial(rate_of_tlcoord, path, prompts), partial(rate_of_transformers, model, prompts)
            score(f"New tokens/s, {name}, batch of {len(prompts)}", *medians(arguments.rounds, *contenders), least=1.5)


if __name__ == "__main__":
    main()
