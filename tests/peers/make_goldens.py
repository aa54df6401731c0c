"""Writes tests/golden with PyTorch, Transformers and tokenizers, so that scripts/test needs none of them.

Run it with `scripts/test goldens`.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import numpy
import reference
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GPT2Config, GPT2LMHeadModel

LENGTH = 12
VOCABULARY = 257  # odd, so that tensor parallelism has to pad it
SHAPE = {"vocab_size": VOCABULARY, "n_positions": 16, "n_embd": 16, "n_head": 4}
WARM_COSINE = {"lr": 1e-2, "schedule": "cosine", "warmup_steps": 3, "min_lr": 1e-3}

# Adam cancels a constant factor in the gradient, except against a large eps. The last two cases have one.
CASES = {
    "base": ("tied", WARM_COSINE),
    "untied": ("untied", WARM_COSINE),
    "clipped": ("tied", {"lr": 3e-2, "grad_clip": 0.01, "eps": 1e-4}),
    "unclipped": (
        "tied",
        {"lr": 1e-2, "grad_clip": 0, "eps": 1e-2, "betas": [0.8, 0.9], "weight_decay": 0.5}
        | {"schedule": "linear", "decay_steps": 8, "min_lr": 2e-3},
    ),
}

TEXT = (
    "The ranks meet, the ranks agree; they'll train, we've waited, it's done. I'm sure they'd say DON'T.\n"
    "  Two spaces,   three\tand a tab.\r\nA line ends in spaces   \n\n\nNumbers: 3.14159, 1,000,000 and ١٢٣.\n"
    "Naïve café, é, Straße, Ελληνικά, русский, 日本語のテキスト, 한국어, हिन्दी, 🙂👩‍🔬🇳🇴.\n"
    "No-break\u00a0space, thin\u2009space, wide\u3000space, Mongolian \u180e separator, next\u0085line, \x1c\x00.\n"
    "An end<|endoftext|>inside <|endoftext|> a text, a near miss <|endoftext, and a two word token.\n"
    f"{'a' * 150} {'ab' * 60} {'=' * 90}   "
)


def make_model(folder, dtype, max_shard_size, **config):
    model = GPT2LMHeadModel(GPT2Config(**SHAPE, **config, bos_token_id=None, eos_token_id=None))
    with torch.no_grad():
        # Fresh biases and gains are 0 and 1, which would hide their being mixed up.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    (folder / "generation_config.json").unlink(missing_ok=True)


def make_tokens(path, sample_count, generator):
    likely = [0, 1, 2, 3, 127, 128, 129, 130, 255, 256]  # at the shards' edges
    tokens = [
        generator.choice(likely) if generator.random() < 0.7 else generator.randrange(VOCABULARY)
        for _ in range(sample_count * LENGTH + 5)
    ]
    numpy.array(tokens, dtype="<u2").tofile(path)
    return tokens


def make_training_goldens(folder):
    torch.manual_seed(0)
    generator = random.Random(0)
    make_model(folder / "tied", torch.float32, "1GB", n_layer=5)
    untied = {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 1e-3}
    make_model(folder / "untied", torch.float16, "15KB", n_layer=2, n_inner=24, **untied)
    training = make_tokens(folder / "train.uint16", 37, generator)
    validation = make_tokens(folder / "validation.uint16", 11, generator)

    cases = {}
    for name, (model_name, optimizer) in CASES.items():
        train = {"steps": 10, "global_batch_size": 10, "optimizer": optimizer}
        model = reference.load_model(folder / model_name)
        lines = reference.train(model, training, LENGTH, train)
        lines[-1]["validation_loss"] = reference.validation_loss(model, validation, LENGTH)
        cases[name] = {"model": model_name, "sequence_length": LENGTH, "train": train, "metrics": lines}
    (folder / "training.json").write_text(json.dumps(cases, indent=1) + "\n")


def make_tokenizer_goldens(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=480, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"], show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_tokens(["two word", "d<"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenized.json").write_text(json.dumps({"text": TEXT, "tokens": tokenizer.encode(TEXT).ids}) + "\n")


if __name__ == "__main__":
    golden = Path(sys.argv[1])
    for model_folder in ("tied", "untied"):
        shutil.rmtree(golden / model_folder, ignore_errors=True)
    make_training_goldens(golden)
    make_tokenizer_goldens(golden)
