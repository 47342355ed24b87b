"""Train one model with one optimizer: Muon for its hidden matrices, and AdamW for the rest."""

import torch

import compiled_optim as co

torch.manual_seed(0)
tokens = torch.randint(50, (256,))
hidden = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32))
model = torch.nn.Sequential(torch.nn.Embedding(50, 32), hidden, torch.nn.Linear(32, 50))

optimizer = co.Muon(co.muon_groups(model, adamw={"lr": 3e-3}), lr=0.02, fused=True)

for step in range(101):
    loss = torch.nn.functional.cross_entropy(model(tokens), tokens * 7 % 50)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 25 == 0:
        print(f"step {step}: loss {loss:.4f}")
