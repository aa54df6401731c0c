"""The shapes of the models that are timed, and jobs that train them from random weights on random tokens."""

import dataclasses

import numpy


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    config: dict
    sequence_length: int
    batch: int

    @property
    def tokens_per_step(self):
        return self.batch * self.sequence_length

    def job(self, machine):
        """A job file that lacks only `train.steps`. The tokens follow Zipf's law, so there is something to learn."""
        vocabulary = self.config["vocab_size"]
        data = machine.folder / f"tokens-{vocabulary}.uint32"
        if not data.exists():
            (numpy.random.default_rng(0).zipf(1.3, 4_000_000) % vocabulary).astype(numpy.uint32).tofile(data)
        return {
            "model": {"config": self.config},
            "data": {"train": str(data), "sequence_length": self.sequence_length},
            "train": {"global_batch_size": self.batch},
            "fault_tolerance": {"snapshot_every": "never"},
        }

    def sized_for(self, machine):
        """A rehearsal keeps the architecture and shrinks every size."""
        if machine.is_real:
            return self
        if self.config["model_type"] == "gpt2":
            return SMALL_GPT2
        sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
        if "moe_intermediate_size" in self.config:
            sizes |= {"moe_intermediate_size": 16}
        name = f"a tiny {self.config['model_type']}"
        return Workload(name, self.config | sizes | heads, self.sequence_length // 32, min(self.batch, 4))


def gpt2(vocabulary, positions, hidden_size, layers, heads):
    sizes = {"vocab_size": vocabulary, "n_positions": positions, "n_embd": hidden_size}
    return {"model_type": "gpt2", "n_layer": layers, "n_head": heads} | sizes


SMALL_GPT2 = Workload("a small GPT-2", gpt2(256, 128, 128, 4, 4), sequence_length=128, batch=8)
GPT2_124M = Workload("GPT-2 124M", gpt2(50257, 1024, 768, 12, 12), sequence_length=1024, batch=32)
QWEN_05B = Workload(
    "Qwen2.5 0.5B",
    {
        "model_type": "qwen2",
        "vocab_size": 151936,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
    sequence_length=2048,
    batch=32,
)
LLAMA_1B = Workload(
    "Llama 3.2 1B",
    {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    },
    sequence_length=2048,
    batch=32,
)
EXPERT_KEYS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_30B_LAYERS = Workload(
    "4 layers of Qwen3-30B-A3B",
    {
        "model_type": "qwen3_moe",
        "vocab_size": 32000,
        "hidden_size": 2048,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    }
    | EXPERT_KEYS,
    sequence_length=4096,
    batch=16,
)
