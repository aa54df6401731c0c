"""What a job computes, written with PyTorch and Transformers from the definitions in docs/training.md."""

import math

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

IGNORED = -100
GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULTS = {
    "lr": 3e-4,
    "betas": [0.9, 0.95],
    "eps": 1e-8,
    "weight_decay": 0.1,
    "grad_clip": 1.0,
    "schedule": "constant",
    "warmup_steps": 0,
    "min_lr": 0.0,
}


def download(name):
    return snapshot_download(name, allow_patterns=["*config.json", "model.safetensors", "tokenizer.json"])


def load_model(folder):
    """Evaluation mode turns dropout off; gradients still flow."""
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model.eval()


def stream_samples(tokens, length):
    """A sample is its inputs and its targets."""
    starts = range(0, len(tokens) - length, length)
    return [(tokens[i : i + length], tokens[i + 1 : i + length + 1]) for i in starts]


def example_sample(prompt, completion, length):
    return (prompt + completion)[:-1][:length], ([IGNORED] * len(prompt) + completion)[1:][:length]


def mean_loss(model, inputs, targets):
    logits = model(input_ids=inputs, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def padded(samples):
    longest = max(len(inputs) for inputs, _ in samples)
    return [
        torch.tensor([row + [padding] * (longest - len(row)) for row in rows])
        for rows, padding in zip(zip(*samples, strict=True), (0, IGNORED), strict=True)
    ]


def batch_loss(model, samples):
    return mean_loss(model, *padded(samples))


def losses_with_experts(model, samples):
    """The batch's loss, its auxiliary loss, and each expert's load as [sparse layers, experts]."""
    inputs, targets = padded(samples)
    output = model(input_ids=inputs, use_cache=False, output_router_logits=True)
    terms, loads = [], []
    for layer in output.router_logits:
        experts = layer.shape[-1]
        loads.append(0)
        for logits, (tokens, _) in zip(layer.view(*inputs.shape, experts), samples, strict=True):
            probabilities = logits[: len(tokens)].softmax(-1)
            counts = probabilities.topk(model.config.num_experts_per_tok).indices.flatten().bincount(minlength=experts)
            terms.append(experts * (counts / len(tokens) * probabilities.mean(0)).sum())
            loads[-1] = loads[-1] + counts.double()
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), targets.flatten())
    return loss, torch.stack(terms).mean(), torch.stack(loads) / loads[0].mean()


def counted_tokens(samples):
    return sum(target != IGNORED for _, targets in samples for target in targets)


def validation_loss(model, samples):
    with torch.no_grad():
        counts = [counted_tokens([sample]) for sample in samples]
        pairs = zip(samples, counts, strict=True)
        return sum(batch_loss(model, [sample]).item() * count for sample, count in pairs if count) / sum(counts)


def greedy_tokens(model, prompt, most):
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": most, "pad_token_id": 0, "repetition_penalty": 1.0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def learning_rate(settings, step):
    peak, floor, warmup = settings["lr"], settings["min_lr"], settings["warmup_steps"]
    if step <= warmup:
        return peak * step / warmup
    if settings["schedule"] == "constant":
        return peak
    done = min(1.0, (step - warmup) / (settings["decay_steps"] - warmup))
    left = (1 + math.cos(math.pi * done)) / 2 if settings["schedule"] == "cosine" else 1 - done
    return floor + (peak - floor) * left


def make_optimizer(model, settings, **options):
    matrices = [p for p in model.parameters() if p.dim() >= 2]
    vectors = [p for p in model.parameters() if p.dim() < 2]
    groups = [{"params": matrices, "weight_decay": settings["weight_decay"]}, {"params": vectors, "weight_decay": 0}]
    return torch.optim.AdamW(groups, settings["lr"], tuple(settings["betas"]), settings["eps"], **options)


def train(model, samples, job_train):
    """Takes a job's `train` section, with unshuffled samples, and returns a line of metrics for each step."""
    steps, batch = job_train["steps"], job_train["global_batch_size"]
    settings = DEFAULTS | {"decay_steps": steps} | job_train.get("optimizer", {})
    optimizer = make_optimizer(model, settings)
    lines = []
    for step in range(1, steps + 1):
        rate = learning_rate(settings, step)
        for group in optimizer.param_groups:
            group["lr"] = rate
        of_step = [samples[i % len(samples)] for i in range((step - 1) * batch, step * batch)]
        optimizer.zero_grad()
        if hasattr(model.config, "router_aux_loss_coef"):
            loss, aux_loss, loads = losses_with_experts(model, of_step)
            (loss + job_train.get("router_aux_loss", model.config.router_aux_loss_coef) * aux_loss).backward()
            routing = {"aux_loss": aux_loss, "max_expert_load": loads.max(), "min_expert_load": loads.min()}
        else:
            loss, routing = batch_loss(model, of_step), {}
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings["grad_clip"] or math.inf)
        optimizer.step()
        lines.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": rate})
        lines[-1] |= {key: value.item() for key, value in routing.items()}
    return lines
