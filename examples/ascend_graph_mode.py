"""Fine-tune a language model on Ascend, with forward, backward, clipping and AdamW in one GE graph.

    python examples/ascend_graph_mode.py                                    a tiny Llama; needs no download
    python examples/ascend_graph_mode.py --model Qwen/Qwen3-0.6B --lr 2e-5 --text notes.txt

It needs torch_npu and transformers.
"""

import argparse
from pathlib import Path

import torch
import transformers

import compiled_optim as co

BATCH, LENGTH = 4, 32


def load(name: str | None, text: str) -> tuple[torch.nn.Module, list[int]]:
    """The model and the text's tokens. The tiny model reads bytes."""
    if name is not None:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config), list(text.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a name or a folder for from_pretrained")
    parser.add_argument(
        "--text", type=Path, default=Path(__file__), help="a file to learn; by default this one"
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=1e-2)
    args = parser.parse_args()

    device = "npu" if hasattr(torch, "npu") else "cpu"
    model, tokens = load(args.model, args.text.read_text(encoding="utf-8"))
    if len(tokens) < LENGTH:
        parser.error(f"the text has {len(tokens)} tokens, and a batch needs {LENGTH}")
    windows = torch.tensor(tokens).unfold(0, LENGTH, 1)
    model.to(device).train()

    optimizer = co.AdamW(model.parameters(), lr=args.lr)
    co.compile_step(optimizer, target="ascend", max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    def loss_of(batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            return model(input_ids=batch, labels=batch, use_cache=False).loss

    train = co.compile_train_step(loss_of, optimizer)
    for step in range(args.steps):
        # Every batch has one shape, so the graph stays static.
        loss = train(windows[torch.randint(len(windows), (BATCH,))].to(device))
        schedule.step()
        if step % 10 == 0 or step == args.steps - 1:
            print(f"step {step}: loss {loss:.3f}, gradient norm {optimizer.grad_norm:.3f}")
    print(co.explain(optimizer))


if __name__ == "__main__":
    main()
