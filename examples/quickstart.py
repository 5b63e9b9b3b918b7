"""Train a little, save, and stop. Run it again, and it goes on from there."""

import os

import torch

import statetree as st

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
state = {"model": model, "optim": optimizer, "rng": st.RNG(), "step": 0}
if os.path.exists("ckpt/quickstart"):
    st.restore(state, "ckpt/quickstart")
for x in torch.randn(10, 32, 4):
    (loss := (model(x) - x.sum(1, keepdim=True)).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
state["step"] += 10
st.save(state, "ckpt/quickstart", overwrite=True)
print(f"step {state['step']}, loss {loss.item():.4f}", st.open("ckpt/quickstart"), sep="\n")
