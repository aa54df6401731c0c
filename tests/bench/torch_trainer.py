"""The peer of `scripts/bench train` and `saving`: Transformers' model with fused attention, GELU and AdamW.

torchrun starts it with the case as JSON. Rank 0 prints the seconds of each step, and its peak memory.
"""

import json
import os
import sys
import time

import reference
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D
from workloads import memory_mib

GPT2 = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "activation_function": "gelu_pytorch_tanh"}


# An operator of our own, since the compiler accepts oneDNN's only for frozen weights.
@torch.library.custom_op("bench::onednn_linear", mutates_args=())
def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


onednn_linear.register_fake(lambda x, weight, bias=None: x.new_empty(*x.shape[:-1], len(weight)))


class OneDnnLinear(torch.autograd.Function):
    """A linear layer's three matmuls through oneDNN. In fp32 PyTorch would give them to MKL."""

    @staticmethod
    def forward(context, x, weight, bias):
        context.save_for_backward(x, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(context, dy):
        x, weight = context.saved_tensors
        rows = dy.flatten(0, -2)
        d_weight = onednn_linear(rows.T, x.flatten(0, -2).T)
        return onednn_linear(dy, weight.T), d_weight, rows.sum(0) if context.needs_input_grad[2] else None


def use_onednn():
    torch.nn.Linear.forward = lambda layer, x: OneDnnLinear.apply(x, layer.weight, layer.bias)
    Conv1D.forward = lambda layer, x: OneDnnLinear.apply(x, layer.weight.T, layer.bias)


def mean_loss(model, inputs, targets):
    with torch.autocast("cpu", torch.bfloat16, enabled=case.get("precision") == "bf16"):
        return reference.mean_loss(model, inputs, targets)


def whole_pass(model):
    loss_of = torch.compile(mean_loss) if case.get("compile") else mean_loss
    return lambda inputs, targets: loss_of(model, inputs, targets).backward()


def data_parallel(model):
    if "dp" in case:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return [list(model.parameters())], whole_pass(model)


def fully_sharded(model):
    """FSDP2, which reshards each layer after its forward pass as ZeRO-3 does."""
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (case["dp"],))
    for layer in model.transformer.h:
        if case.get("compile"):
            layer.compile()
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return [list(model.parameters())], lambda inputs, targets: reference.mean_loss(model, inputs, targets).backward()


def tensor_parallel(model):
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = dist.init_device_mesh("cpu", (case["tp"],))
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    kinds = [[each for each in model.parameters() if isinstance(each, DTensor) == split] for split in (False, True)]
    return kinds, whole_pass(model)


class Stage(torch.nn.Module):
    """One half of a Llama."""

    def __init__(self, model, is_first):
        super().__init__()
        self.body, self.head = model.model, None if is_first else model.lm_head
        half = len(self.body.layers) // 2
        self.body.layers = self.body.layers[:half] if is_first else self.body.layers[half:]
        if is_first:
            self.body.norm = torch.nn.Identity()
        else:
            self.body.embed_tokens = None

    def forward(self, x):
        if self.head is None:
            return self.body(input_ids=x, use_cache=False).last_hidden_state
        return self.head(self.body(inputs_embeds=x, use_cache=False).last_hidden_state)


def pipeline(model):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def loss_of(logits, targets):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    half = Stage(model, rank == 0)
    schedule = Schedule1F1B(PipelineStage(half, rank, 2, torch.device("cpu")), case["micro_batches"], loss_of)

    def run(inputs, targets):
        return schedule.step(inputs) if rank == 0 else schedule.step(target=targets, return_outputs=False)

    return [list(half.parameters())], run


def saver(model, optimizer):
    """Saves in the background, once the save before is done."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    from torch.distributed.checkpoint.state_dict import get_state_dict

    # The options are for GPUs and for saving from another process.
    plain = StagingOptions(
        use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
    )
    stager = DefaultStager(plain) if case["keeps_staging"] else None
    while True:
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments}
        saving = dcp.async_save(state, checkpoint_id=case["folder"], async_stager=stager)
        try:
            yield
        finally:
            saving.result()


case = json.loads(sys.argv[1])
rank = int(os.environ["RANK"])
dist.init_process_group("gloo")
if case.get("onednn"):
    use_onednn()
config = AutoConfig.for_model(
    **(case["config"] if "model_type" in case["config"] else GPT2 | case["config"] | {"model_type": "gpt2"})
)
experts = {"experts_implementation": case["experts"]} if "experts" in case else {}
model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", **experts)
ways = {"zero": fully_sharded, "tp": tensor_parallel, "pp": pipeline}
kinds, run_passes = next((way for key, way in ways.items() if key in case), data_parallel)(model)
optimizers = [torch.optim.AdamW(each, 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True) for each in kinds]
saves = saver(model, optimizers[0])

torch.manual_seed(0)
seconds = []
for step in range(case["steps"]):
    tokens = torch.randint(256, (case["batch"] // case.get("dp", 1), case["length"] + 1))
    start = time.perf_counter()
    if "save_every" in case and step > 0 and step % case["save_every"] == 0:
        next(saves)
    run_passes(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
    for parameters, optimizer in zip(kinds, optimizers, strict=True):
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
    seconds.append(time.perf_counter() - start)

saves.close()
if rank == 0:
    print(json.dumps({"seconds": seconds, "peak_mib": memory_mib("self")}))
dist.destroy_process_group()
