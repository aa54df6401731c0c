"""The peer of `scripts/bench train`: Transformers' GPT-2 with fused attention, GELU and AdamW, under DDP.

torchrun starts it with the case as JSON. Rank 0 prints the seconds of each step.
"""

import json
import os
import sys
import time

import reference
import torch
from transformers import GPT2Config, GPT2LMHeadModel

case = json.loads(sys.argv[1])
world = int(os.environ["WORLD_SIZE"])
torch.set_num_threads(case["threads"])
no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
config = GPT2Config(**case["config"], **no_dropout, activation_function="gelu_pytorch_tanh", attn_implementation="sdpa")
model = GPT2LMHeadModel(config)
optimizer = reference.make_optimizer(model, reference.DEFAULTS, fused=True)
if world > 1:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
loss_of = torch.compile(reference.mean_loss) if case["compile"] else reference.mean_loss

seconds = []
for _ in range(case["steps"]):
    tokens = torch.randint(256, (case["batch"] // world, case["length"] + 1))
    start = time.perf_counter()
    loss = loss_of(model, tokens[:, :-1], tokens[:, 1:])
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    seconds.append(time.perf_counter() - start)

if os.environ["RANK"] == "0":
    print(json.dumps(seconds))
if world > 1:
    torch.distributed.destroy_process_group()
