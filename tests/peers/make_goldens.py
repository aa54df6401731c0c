"""Writes tests/golden with PyTorch, Transformers and tokenizers, so that scripts/test needs none of them.

Run it with `scripts/test goldens`.
"""

import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import chat_reference
import numpy
import reference
import tiny_tokenizers
import torch
from tiny_adapters import ADAPTERS, load_adapter, make_adapter
from tiny_models import MODELS, SELF_CONTAINED, VOCABULARY, make_model
from tiny_tokenizers import MORE_TEXT, TEXT
from tokenizers import Tokenizer

LENGTH = 12
WARM_COSINE = {"lr": 1e-2, "schedule": "cosine", "warmup_steps": 3, "min_lr": 1e-3}
FAMILY_OPTIMIZER = {"lr": 3e-3, "warmup_steps": 2}
FAMILIES = ["llama", "qwen2", "qwen3", "mistral"]

# Adam cancels a constant factor in the gradient, except against a large eps. The clipping cases have one.
CASES = {
    "base": ("tied", WARM_COSINE),
    "untied": ("untied", WARM_COSINE),
    "clipped": ("tied", {"lr": 3e-2, "grad_clip": 0.01, "eps": 1e-4}),
    "unclipped": (
        "tied",
        {"lr": 1e-2, "grad_clip": 0, "eps": 1e-2, "betas": [0.8, 0.9], "weight_decay": 0.5}
        | {"schedule": "linear", "decay_steps": 8, "min_lr": 2e-3},
    ),
} | {name: (name, FAMILY_OPTIMIZER) for name in FAMILIES}


def make_tokens(path, sample_count, generator):
    likely = [0, 1, 2, 3, 127, 128, 129, 130, 255, 256]  # at the shards' edges
    tokens = [
        generator.choice(likely) if generator.random() < 0.7 else generator.randrange(VOCABULARY)
        for _ in range(sample_count * LENGTH + 5)
    ]
    numpy.array(tokens, dtype="<u2").tofile(path)
    return tokens


def make_examples(folder, generator):
    """Of every length: some have no prompt, some are cut, and some are left out for lack of a target."""
    tokenizer = Tokenizer.from_file(str(folder / "llama/tokenizer.json"))
    words = TEXT.split(" ")[:60]
    lines = [
        {key: " ".join(generator.choices(words, k=generator.randrange(6))) for key in ("prompt", "completion")}
        for _ in range(23)
    ]
    (folder / "examples.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    samples = [
        reference.example_sample(
            tokenizer.encode(line["prompt"]).ids,
            [*tokenizer.encode(line["completion"], add_special_tokens=False).ids, 0],
            LENGTH,
        )
        for line in lines
    ]
    return [sample for sample in samples if reference.counted_tokens([sample]) > 0]


def train_case(folder, model_name, optimizer, training, validation, model=None, **settings):
    train = {"steps": 10, "global_batch_size": 10, "optimizer": optimizer} | settings
    model = model or reference.load_model(folder / model_name)
    evaluation = {"loss": reference.validation_loss(model, validation), "tokens": reference.counted_tokens(validation)}
    lines = reference.train(model, training, train)
    lines[-1]["validation_loss"] = reference.validation_loss(model, validation)
    return {"model": model_name, "sequence_length": LENGTH, "train": train, "evaluation": evaluation, "metrics": lines}


def make_training_goldens(folder):
    torch.manual_seed(0)
    generator = random.Random(0)
    for name in MODELS:
        shutil.rmtree(folder / name, ignore_errors=True)
        make_model(name, folder / name)
    shutil.copy(folder / "tokenizers/llama3.json", folder / "llama/tokenizer.json")
    training = reference.stream_samples(make_tokens(folder / "train.uint16", 37, generator), LENGTH)
    validation = reference.stream_samples(make_tokens(folder / "validation.uint16", 11, generator), LENGTH)
    examples = make_examples(folder, generator)

    cases = {name: train_case(folder, *case, training, validation) for name, case in CASES.items()}
    cases["examples"] = train_case(folder, *CASES["llama"], examples, examples)
    (folder / "training.json").write_text(json.dumps(cases, indent=1) + "\n")


def write_by_name(path, entries):
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def make_generation_goldens(folder):
    generator = random.Random(0)
    cases = {}
    for name in ["tied", *FAMILIES]:
        model = reference.load_model(folder / name)
        longest, most = (8, 8) if name == "tied" else (40, 20)
        lengths = [1, longest] + [generator.randrange(1, longest) for _ in range(9)]
        prompts = [[generator.randrange(VOCABULARY) for _ in range(length)] for length in lengths]
        completions = [reference.greedy_tokens(model, prompt, most) for prompt in prompts]
        cases[name] = {"max_new_tokens": most, "prompts": prompts, "completions": completions}

    model = reference.load_model(folder / "llama")
    tokenizer = Tokenizer.from_file(str(folder / "llama/tokenizer.json"))
    prompts = ["The ranks", "", "Naïve café 🙂"]
    completions = [reference.greedy_tokens(model, tokenizer.encode(prompt).ids, 20) for prompt in prompts]
    texts = tokenizer.decode_batch(completions)
    cases["text"] = {"max_new_tokens": 20, "prompts": prompts, "completions": completions, "texts": texts}
    write_by_name(folder / "generation.json", cases)


def write_expected(folder, name, model_name, load):
    """Writes a folder's own training and generation cases. `load` gives its model."""
    generator = random.Random(0)
    tokens = (numpy.fromfile(folder / f"{part}.uint16", dtype="<u2").tolist() for part in ("train", "validation"))
    samples = [reference.stream_samples(each, LENGTH) for each in tokens]
    training = train_case(folder, model_name, FAMILY_OPTIMIZER, *samples, load())
    model = load()
    lengths, most = ((3, 8, 5), 8) if model_name == "tied" else ((9, 40, 17, 23, 12), 20)
    prompts = [[generator.randrange(VOCABULARY) for _ in range(length)] for length in lengths]
    completions = [reference.greedy_tokens(model, prompt, most) for prompt in prompts]
    generation = {"max_new_tokens": most, "prompts": prompts, "completions": completions}
    cases = {"training.json": training, "generation.json": generation}
    if "aux_loss" in training["metrics"][0]:
        without = train_case(folder, model_name, FAMILY_OPTIMIZER, *samples, load(), router_aux_loss=0)
        cases["without_aux_loss"] = without["metrics"]
    write_by_name(folder / name / "expected.json", cases)


def make_self_contained_golden(folder, name):
    torch.manual_seed(0)
    shutil.rmtree(folder / name, ignore_errors=True)
    make_model(name, folder / name)
    write_expected(folder, name, name, lambda: reference.load_model(folder / name))


def make_adapter_golden(folder, name):
    torch.manual_seed(0)
    shutil.rmtree(folder / name, ignore_errors=True)
    base, options = ADAPTERS[name]
    make_adapter(folder / base, options, folder / name)
    write_expected(folder, name, base, lambda: load_adapter(folder / base, folder / name))


def make_tokenizer_goldens(folder):
    tokenizer = tiny_tokenizers.gpt2()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenized.json").write_text(json.dumps({"text": TEXT, "tokens": tokenizer.encode(TEXT).ids}) + "\n")

    (folder / "tokenizers").mkdir(exist_ok=True)
    make_style_goldens(folder / "tokenizers/expected.json", tiny_tokenizers.STYLES, TEXT + MORE_TEXT)
    chat_text = TEXT + MORE_TEXT + tiny_tokenizers.CHAT_TEXT
    make_style_goldens(folder / "tokenizers/expected_chat.json", tiny_tokenizers.CHAT_STYLES, chat_text)


def make_style_goldens(path, styles, text):
    generator = random.Random(0)
    cases = {"text": text}
    for name, make in styles.items():
        tokenizer = make()
        tokenizer.save(str(path.with_name(f"{name}.json")), pretty=False)
        tokens = tokenizer.encode(text).ids
        noise = [generator.randrange(tokenizer.get_vocab_size() + 5) for _ in range(200)]
        cases[name] = {"tokens": tokens, "noise": noise, "decoded": tokenizer.decode(tokens + noise)}
    write_by_name(path, cases)


def make_chat_goldens(folder):
    with tempfile.TemporaryDirectory() as scratch:
        write_by_name(folder / "chats.json", chat_reference.golden_chats(Path(scratch)))


if __name__ == "__main__":
    golden = Path(sys.argv[1])
    make_tokenizer_goldens(golden)
    make_chat_goldens(golden)
    make_training_goldens(golden)
    make_generation_goldens(golden)
    for model_name in SELF_CONTAINED:
        make_self_contained_golden(golden, model_name)
    for each in ADAPTERS:
        make_adapter_golden(golden, each)
