"""A loop like PPO's, with one policy call for each of 16 environments. A step is a rollout and 32 updates."""

import numpy as np
import torch
from steplog import FIXED, log, step_ended
from torch import nn

N, T = 16, 256
policy = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 4))
opt = torch.optim.Adam(policy.parameters(), 3e-4)
state = np.zeros((N, 8), np.float32)
B = np.random.randn(4, 8).astype(np.float32)


@torch.no_grad()
def act(obs):
    return torch.distributions.Categorical(logits=policy(torch.from_numpy(obs))).sample().numpy()


def rollout():
    global state
    obs, acts = [], []
    for _ in range(T):
        a = act(state) if FIXED else np.array([act(s) for s in state])  # the fault
        obs.append(state)
        acts.append(a)
        state = 0.9 * state + 0.1 * B[a]
    return torch.from_numpy(np.concatenate(obs)), torch.from_numpy(np.concatenate(acts))


def update(obs, acts):
    adv = -obs.pow(2).sum(1)
    for _ in range(4):
        for idx in torch.randperm(len(obs)).split(512):
            loss = -(policy(obs[idx]).log_softmax(1).gather(1, acts[idx, None])[:, 0] * adv[idx]).mean()
            opt.zero_grad()
            loss.backward()
            opt.step()
            log("pass")


while True:
    batch = rollout()
    update(*batch)
    step_ended()
