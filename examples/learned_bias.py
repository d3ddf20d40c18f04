"""Trains a small model with a learned relative bias, through the FlexAttention drop-in.

The task is to repeat the token from a few places back. The model has no position embedding, so only
its bias can tell it where to look.
"""

import argparse

import torch
from torch import Tensor, nn

from anyattn.integrations.flex_attention import BlockMask, create_block_mask, flex_attention

TOKENS, HEADS, HEAD_SIZE, BATCH = 16, 2, 16, 8


class Model(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.qkv = nn.Embedding(TOKENS, 3 * HEADS * HEAD_SIZE)
        self.bias = nn.Parameter(torch.zeros(HEADS, length))
        self.logits = nn.Linear(HEADS * HEAD_SIZE, TOKENS)
        nn.init.normal_(self.qkv.weight, std=0.3)

    def score_mod(self, score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + self.bias[h, i - j]

    def forward(self, tokens: Tensor, block_mask: BlockMask) -> Tensor:
        q, k, v = self.qkv(tokens).unflatten(2, (3, HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        out = flex_attention(q, k, v, score_mod=self.score_mod, block_mask=block_mask)
        logits: Tensor = self.logits(out.transpose(1, 2).flatten(2))
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--delay", type=int, default=5, help="how far back the answer lies")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    length, delay = options.length, options.delay
    if not 0 < delay < length:
        parser.error("--delay must be positive, and less than --length")

    torch.manual_seed(0)
    model = Model(length)
    causal = create_block_mask(lambda b, h, i, j: j <= i, None, None, length, length)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for step in range(1, options.steps + 1):
        tokens = torch.randint(TOKENS, (BATCH, length))
        logits = model(tokens, causal)[:, delay:]
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, :-delay])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step:3}: loss {loss.item():.3f}")
    print(f"The bias is largest at a distance of {model.bias.sum(0).argmax()}.")


if __name__ == "__main__":
    main()
