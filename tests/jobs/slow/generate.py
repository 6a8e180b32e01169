"""An inference loop with no KV cache, so each token recomputes the prefix. A step is one answer."""

import torch
from steplog import FIXED, step_ended
from transformers import GPT2Config, GPT2LMHeadModel

model = GPT2LMHeadModel(
    GPT2Config(vocab_size=8192, n_embd=256, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=None)
).eval()


def answer(prompt):
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=24,
        do_sample=True,
        pad_token_id=0,
        use_cache=FIXED,
    )


while True:
    answer(torch.randint(1, 8192, (1, 128)))
    step_ended()
