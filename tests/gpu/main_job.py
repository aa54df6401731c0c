"""The main job: `tlcoord submit` trains a Llama on real text, as PyTorch does, and survives a kill."""

import dataclasses
import functools

import curves
import torch
from cluster import changed
from recovery import kill_after_snapshot
from transformers import AutoModelForCausalLM, LlamaConfig

HEAD_DIMENSION = 64
LEAST_TEXT_BYTES = 10_000
# Rounding sends two runs apart, and the gradient norm shows that long before the loss does.
STEPS_WITH_EQUAL_GRADIENTS = 6


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    heads: int  # two share each KV head
    sequence_length: int
    batch: int
    steps: int
    snapshot_every: int
    lr: float  # low enough that no spike in the loss magnifies the rounding


SIZES = {
    "cuda": Size(layers=4, heads=4, sequence_length=256, batch=8, steps=50, snapshot_every=10, lr=3e-4),
    "cpu": Size(layers=2, heads=2, sequence_length=64, batch=4, steps=20, snapshot_every=5, lr=1e-3),
    "emulated": Size(layers=1, heads=2, sequence_length=32, batch=2, steps=12, snapshot_every=2, lr=2e-3),
}


def llama_job(machine):
    """Saves a Llama with random weights, and returns a job that trains it on the bytes of the text, in order."""
    size, folder = SIZES[machine.kind], machine.folder / "llama"
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=size.heads * HEAD_DIMENSION,
        intermediate_size=2 * size.heads * HEAD_DIMENSION,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads // 2,
        max_position_embeddings=size.sequence_length,
        bos_token_id=None,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    data = {"train": str(machine.text), "format": "text", "tokenizer": "bytes", "shuffle": False}
    return {
        "precision": "bf16",
        "model": {"path": str(folder)},
        "data": data | {"sequence_length": size.sequence_length},
        "train": {
            "steps": size.steps,
            "global_batch_size": size.batch,
            "optimizer": {"lr": size.lr, "warmup_steps": 5},
        },
    }


def require_pytorch_curve(machine, job, ours):
    """Trains the job's model on the job's batches with Transformers, and describes how close `ours` is."""
    theirs = machine.run_torch("transformers", "torch_reference.py", {"job": job})
    loss = curves.require_close(ours, theirs, ["loss"], "bf16")
    early = STEPS_WITH_EQUAL_GRADIENTS
    norm = curves.require_close(ours[:early], theirs[:early], ["grad_norm"], "bf16")
    return f"{len(ours)} losses within {loss:.1e} of PyTorch's fp32, and {early} gradient norms within {norm:.1e}"


def checks(cluster):
    machine = cluster.machine
    job = functools.cache(lambda: llama_job(machine))
    trained = functools.cache(lambda: cluster.run(job()))

    def trains():
        trained().require_fused_attention()
        return f"{curves.require_learning(trained().metrics())}, on {trained().status()['ranks'][0]['device']}"

    def survives():
        snapshots = changed(job(), fault_tolerance={"snapshot_every": SIZES[machine.kind].snapshot_every})
        return kill_after_snapshot(cluster, snapshots, trained().metrics())

    yield "a Llama trains on text in bf16", trains
    yield "it matches PyTorch", lambda: require_pytorch_curve(machine, job(), trained().metrics())
    yield "it survives a SIGKILL", survives
