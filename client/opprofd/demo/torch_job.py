"""Teaches a small transformer to reverse sequences. It trains until its stdin closes."""

import select
import sys
from typing import Any

import torch
from torch import nn

TOKENS, LENGTH, WIDTH, BATCH = 64, 48, 128, 32


class Reverser(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.position = nn.Parameter(torch.randn(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens: Any) -> Any:
        hidden = self.embed(tokens) + self.position
        hidden = self.encoder(hidden)
        return self.head(hidden)


def train_step(model: Reverser, optimizer: Any) -> None:
    tokens = torch.randint(TOKENS, (BATCH, LENGTH))
    logits = model(tokens)
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main() -> None:
    model = Reverser()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    train_step(model, optimizer)
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        train_step(model, optimizer)


if __name__ == "__main__":
    main()
