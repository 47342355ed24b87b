"""Fine-tune a language model with Hugging Face's Trainer in graph mode, on every device of a machine.

    torchrun --nproc-per-node 2 examples/trainer_graph_mode.py          a tiny Llama; needs no download
    torchrun --nproc-per-node 8 examples/trainer_graph_mode.py --model Qwen/Qwen3-0.6B --lr 2e-5 --bf16 \\
        --length 512 --text notes.txt

It needs transformers and accelerate. Without an NPU or a GPU it runs on the CPU.
"""

import argparse
from pathlib import Path

import torch
import transformers

import compiled_optim as co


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
    parser.add_argument("--output", default="trainer-output", help="the folder for checkpoints")
    parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--logging-steps", type=int, default=10)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--bf16", action="store_true", help="compute in bf16, with fp32 weights")
    parser.add_argument("--stock", action="store_true", help="leave the Trainer as it is, to compare")
    args = parser.parse_args()

    transformers.set_seed(0)
    model, tokens = load(args.model, args.text.read_text(encoding="utf-8"))
    if len(tokens) < args.length:
        parser.error(f"the text has {len(tokens)} tokens, and a sequence needs {args.length}")
    windows = torch.tensor(tokens).unfold(0, args.length, 1)
    arguments = transformers.TrainingArguments(
        args.output,
        max_steps=args.steps,
        learning_rate=args.lr,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        dataloader_drop_last=True,  # Every batch then has one shape, and so one graph.
        bf16=args.bf16,
        use_cpu=not torch.accelerator.is_available(),
        logging_steps=args.logging_steps,
        report_to="none",
    )
    data = torch.utils.data.StackDataset(input_ids=windows, labels=windows)
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    if not args.stock:
        co.use_in_trainer(trainer, graph_mode=True)
    trainer.train()
    if not args.stock and trainer.is_world_process_zero():
        print(co.explain(trainer.optimizer))
    # Free DDP first: torch can deadlock if DDP holds the last reference to a gloo process group.
    accelerator = trainer.accelerator
    del trainer
    accelerator.free_memory()
    accelerator.end_training()


if __name__ == "__main__":
    main()
