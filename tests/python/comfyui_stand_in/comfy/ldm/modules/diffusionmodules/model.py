"""A VAE's block takes its attention as it is made."""

import torch


def normal_attention(q, k, v):
    scores = q.flatten(2).mT @ k.flatten(2) * q.shape[1] ** -0.5
    return (v.flatten(2) @ scores.softmax(2).mT).view(q.shape)


pytorch_attention = xformers_attention = normal_attention


class AttnBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.optimized_attention = normal_attention

    def forward(self, q, k, v):
        return self.optimized_attention(q, k, v)
