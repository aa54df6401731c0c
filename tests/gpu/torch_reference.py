"""Does a job with Transformers in fp32, and writes its metrics. The argument is JSON: `job`, `device` and `metrics`.

The job has a `model.path` and the tokenizer `bytes`, and does not shuffle.
"""

import codecs
import json
import sys
from pathlib import Path

import reference
import torch


def samples_of(job):
    path, length = Path(job["data"]["train"]), job["data"]["sequence_length"]
    if job["data"]["format"] == "jsonl":
        examples = map(json.loads, path.read_text().splitlines())
        pairs = [(list(each["prompt"].encode()), list(each["completion"].encode())) for each in examples]
        return [reference.example_sample(prompt, completion, length) for prompt, completion in pairs]
    with path.open("rb") as file:
        needed = job["train"]["steps"] * job["train"]["global_batch_size"] * length + 1
        text = file.read(len(codecs.BOM_UTF8) + needed).removeprefix(codecs.BOM_UTF8)
    return reference.stream_samples(list(text), length)


def main(case):
    job = case["job"]
    model = reference.load_model(job["model"]["path"]).to(case["device"])
    with torch.device(case["device"]):
        lines = reference.train(model, samples_of(job), job["train"])
    Path(case["metrics"]).write_text("".join(f"{json.dumps(line)}\n" for line in lines))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
