"""GTE's encoder as a sequence classifier. transformers lacks it, so this is its oracle."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional


def modules(**parts):
    return nn.ModuleDict(parts)


class Gte(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        width, inner = config["hidden_size"], config["intermediate_size"]
        layers = [
            modules(
                attention=modules(
                    qkv_proj=nn.Linear(width, 3 * width), o_proj=nn.Linear(width, width)
                ),
                attn_ln=nn.LayerNorm(width, 1e-12),
                mlp=modules(
                    up_gate_proj=nn.Linear(width, 2 * inner, bias=False),
                    down_proj=nn.Linear(inner, width),
                ),
                mlp_ln=nn.LayerNorm(width, 1e-12),
            )
            for _ in range(config["num_hidden_layers"])
        ]
        self.new = modules(
            embeddings=modules(
                word_embeddings=nn.Embedding(config["vocab_size"], width),
                token_type_embeddings=nn.Embedding(1, width),
                LayerNorm=nn.LayerNorm(width, 1e-12),
            ),
            encoder=modules(layer=nn.ModuleList(layers)),
            pooler=modules(dense=nn.Linear(width, width)),
        )
        self.classifier = nn.Linear(width, 1)

    def rotate(self, heads):
        length, size = heads.shape[-2:]
        theta, scaling = self.config["rope_theta"], self.config["rope_scaling"]
        pairs = torch.arange(size // 2)
        if "mixed_b" in scaling:
            slowed = scaling["factor"] ** ((2 * (pairs + 1) / size) ** scaling["mixed_b"])
        else:
            theta, slowed = theta * scaling["factor"], scaling["factor"] ** (2 / size)
        angles = torch.arange(length)[:, None] * theta ** (-2 * pairs / size) / slowed
        cosine, sine = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cosine - second * sine, second * cosine + first * sine], -1)

    def forward(self, input_ids):
        tables = self.new.embeddings
        x = tables.LayerNorm(
            tables.word_embeddings(input_ids) + tables.token_type_embeddings.weight
        )
        for layer in self.new.encoder.layer:
            heads = layer.attention.qkv_proj(x).unflatten(
                -1, (3, self.config["num_attention_heads"], -1)
            )
            queries, keys, values = heads.permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(
                self.rotate(queries), self.rotate(keys), values
            )
            x = layer.attn_ln(x + layer.attention.o_proj(attended.transpose(1, 2).flatten(2)))
            up, gate = layer.mlp.up_gate_proj(x).chunk(2, -1)
            x = layer.mlp_ln(x + layer.mlp.down_proj(functional.gelu(gate) * up))
        return SimpleNamespace(logits=self.classifier(self.new.pooler.dense(x[:, 0]).tanh()))
