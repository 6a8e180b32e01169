"""Training steps for profiled_lines.py, which call the same operators from several lines and in several ways."""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def attend(self, x):
        qkv = self.qkv(x)
        q, k, v = qkv.unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-1, -2) / 8
        scores = functional.softmax(scores, -1)
        scores = functional.dropout(scores, 0.1)
        mixed = (scores @ v).transpose(1, 2).flatten(2)
        return self.out(mixed)

    def forward(self, x):
        x = x + self.attend(self.first_norm(x))
        hidden = self.up(self.second_norm(x))
        hidden = functional.gelu(hidden)
        hidden = functional.dropout(hidden, 0.1)
        return x + self.down(hidden)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 128), nn.Linear(128, 1000)
        self.blocks = nn.Sequential(Block(128), Block(128))
        self.batch, self.labels = torch.randint(1000, (8, 64)), torch.randint(1000, (8 * 64,))

    def forward(self, x):
        x = self.embed(x)
        x = self.blocks(x)
        return self.head(x).flatten(0, 1)


class Conv(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)
        self.first_norm, self.second_norm = nn.BatchNorm2d(32), nn.BatchNorm2d(64)
        self.head = nn.Linear(64 * 8 * 8, 10)
        self.batch, self.labels = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))

    def forward(self, x):
        x = self.first(x)
        x = functional.relu(self.first_norm(x))
        x = functional.max_pool2d(x, 2)
        x = self.second(x)
        x = functional.relu(self.second_norm(x))
        x = functional.max_pool2d(x, 2)
        return self.head(x.flatten(1))


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.weight = nn.Linear(16, 16), nn.Parameter(torch.randn(16, 16) / 4)
        self.batch, self.labels = torch.randn(24, 4, 16), torch.randint(16, (4,))

    def forward(self, inputs):
        state = torch.zeros(4, 16)
        for x in inputs:
            gate = torch.sigmoid(x @ self.weight)
            candidate = self.cell(state).tanh()
            candidate = functional.relu(candidate + x)
            state = gate * state
            state = state + (1 - gate) * candidate
            state = functional.softmax(state, -1)
        return state


MODELS = {"transformer": Transformer, "conv": Conv, "small": Small}


def step(model, optimizer):
    optimizer.zero_grad()
    logits = model(model.batch)
    loss = functional.cross_entropy(logits, model.labels)
    loss.backward()
    optimizer.step()
