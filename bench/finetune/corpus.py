"""English text to fine-tune on, cut into blocks of tokens."""

from pathlib import Path
from pydoc_data.topics import topics

import torch

from bench.shared.errors import BenchError

DEFAULT_CREDIT = "the Python Language Reference (Python Software Foundation, PSF License), from pydoc_data"
HELD_OUT_SHARE = 0.1


def read_text(path: Path | None) -> str:
    if path is None:
        return _language_reference_prose()
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise BenchError(f"cannot read --text {path} as UTF-8 text: {error}") from error


def split_into_blocks(tokens: list[int], length: int, batch_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Training blocks and held-out blocks. The held-out ones are the text's end, not mixed in with it."""
    count = len(tokens) // length
    held_out = max(1, int(count * HELD_OUT_SHARE))
    if count - held_out < batch_size:
        raise BenchError(
            f"the text has {len(tokens)} tokens, too few for a batch of {batch_size} blocks of {length} "
            "and a held-out part"
        )
    blocks = torch.tensor(tokens[: count * length]).view(count, length)
    return blocks[:-held_out], blocks[-held_out:]


def draw_batches(blocks: torch.Tensor, batch_size: int, steps: int, seed: int) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    batches: list[torch.Tensor] = []
    while len(batches) < steps:
        epoch = blocks[torch.randperm(len(blocks), generator=generator)].split(batch_size)
        batches += [batch for batch in epoch if len(batch) == batch_size]
    return batches[:steps]


def _language_reference_prose() -> str:
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    # Indented paragraphs are mostly code and grammar; headings and tables do not end like a sentence.
    prose = (
        " ".join(text.split()) for text in paragraphs if text[:1].isalpha() and text.endswith((".", ":"))
    )
    # Topics repeat whole sections of one another, which would leak training text into the held-out part.
    return "\n\n".join(dict.fromkeys(prose))
