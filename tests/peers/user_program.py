"""An ordinary torchrun program. Rank 0 prints the losses of a few steps under the parallelism that is named."""

import json
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.elastic.multiprocessing.errors import record
from torch.distributed.fsdp import fully_shard


def with_trainer():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 8))]
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, max_steps=4, logging_steps=1, use_cpu=True, ddp_backend="gloo")
        trainer = Trainer(model, settings, train_dataset=data)
        trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def by_hand(kind):
    dist.init_process_group("gloo")
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    if kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(dist.get_rank())
    losses = []
    for step in range(5):
        if kind == "crash" and step == 2 and dist.get_rank() == dist.get_world_size() - 1:
            dist.destroy_process_group()
            raise ValueError("the last rank's own fault")
        loss = (model(torch.randn(4, 8)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@record
def main(kind):
    torch.manual_seed(0)
    losses = with_trainer() if kind == "trainer" else by_hand(kind)
    if os.environ["RANK"] == "0":
        print("\nlosses", json.dumps(losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
