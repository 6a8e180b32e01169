"""A loader that makes very many Python calls."""

import harness
import torch


def words(count):
    yield from range(count)


def token(number):
    return number % 7


class Text(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        first = torch.arange(4.0)
        total = 0
        for word in words(150_000):
            total += token(word)
        return torch.sin(first + total)


torch.set_num_threads(1)
weights = torch.ones(4, requires_grad=True)
harness.ready()
for batch in torch.utils.data.DataLoader(Text()):
    torch.tanh(batch @ weights).sum().backward()
    if not harness.running():
        break
