"""A small Llama, and how its weights divide under tensor parallelism. Both trainers use it."""

import torch
from torch import nn
from torch.nn import functional as F

import shardfmt as sf

VOCABULARY, LAYERS, HEADS, KV_HEADS, HEAD_SIZE, HIDDEN = 101, 2, 8, 4, 4, 52
WIDTH, KV_WIDTH = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE

# By the name of a layer. Saved with the weights, these rules let `shardfmt reshard` work without the model.
SPLITS = {
    "embedding": sf.Split("tp", 0, pad_to=1),  # 101 rows are padded to 102 at tp 2, and to 104 at tp 4
    "head": sf.Split("tp", 0, pad_to=1),
    "qkv": sf.Split("tp", 0, chunks=(WIDTH, KV_WIDTH, KV_WIDTH), unit=HEAD_SIZE),
    "out": sf.Split("tp", 1, unit=HEAD_SIZE),
    "gate_up": sf.Split("tp", 0, chunks=(HIDDEN, HIDDEN)),
    "down": sf.Split("tp", 1),
}


def rotate(x: torch.Tensor) -> torch.Tensor:
    angles = torch.outer(torch.arange(x.size(-2)), 10000 ** -torch.arange(0, 1, 2 / HEAD_SIZE))
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, WIDTH + 2 * KV_WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.RMSNorm(WIDTH)
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
        tp = (HEADS + 2 * KV_HEADS) // heads.size(1)
        q, k, v = heads.split([HEADS // tp, KV_HEADS // tp, KV_HEADS // tp], 1)
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.dropout(self.down(F.silu(gate) * up))


class Llama(nn.Module):
    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleDict({str(index): Block(dropout) for index in range(LAYERS)})
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each token from those before it."""
        x = self.embedding(tokens[:, :-1])
        for layer in self.layers.values():
            x = layer(x)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), tokens[:, 1:].flatten())
