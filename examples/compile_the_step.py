"""Train a small network with a compiled step, clipping, 8-bit state and a moving average of the weights."""

import torch

import compiled_optim as co

torch.manual_seed(0)
inputs = torch.randn(512, 16)
targets = inputs[:, :4].sin()
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 4))
optimizer = co.AdamW(
    model.parameters(),
    lr=0.01,
    fused=True,
    max_grad_norm=1.0,
    skip_nonfinite=True,
    state_dtype="int8",
    ema_decay=0.9,
)

for step in range(200):
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        print(f"step {step}: loss {loss:.4f}, gradient norm {optimizer.grad_norm:.3f}")

with optimizer.ema_weights():
    print(f"averaged weights: loss {torch.nn.functional.mse_loss(model(inputs), targets):.4f}")
print(co.explain(optimizer))
