"""The shapes of the parameter sets."""

Shape = tuple[int, ...]


def gpt2_shapes(
    width: int = 768, layers: int = 12, vocabulary: int = 50257, positions: int = 1024
) -> list[Shape]:
    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    layer_norm: list[Shape] = [(width,), (width,)]
    attention = linear(width, 3 * width) + linear(width, width)
    mlp = linear(width, 4 * width) + linear(4 * width, width)
    block = layer_norm + attention + layer_norm + mlp
    return [(vocabulary, width), (positions, width), *block * layers, *layer_norm]


def resnet50_shapes() -> list[Shape]:
    def normalised_convolution(inputs: int, outputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = normalised_convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += normalised_convolution(inputs, width, 1)
            shapes += normalised_convolution(width, width, 3)
            shapes += normalised_convolution(width, 4 * width, 1)
            if block == 0:
                shapes += normalised_convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    return [*shapes, (1000, inputs), (1000,)]


def small_llama_shapes() -> list[Shape]:
    """SmolLM2-135M: a Llama with grouped-query attention and tied embeddings."""
    width, key_width, hidden, vocabulary, layers = 576, 192, 1536, 49152, 30
    attention: list[Shape] = [(width, width), (key_width, width), (key_width, width), (width, width)]
    mlp: list[Shape] = [(hidden, width), (hidden, width), (width, hidden)]
    block = [*attention, *mlp, (width,), (width,)]
    return [(vocabulary, width), *block * layers, (width,)]


PARAMETER_SETS: dict[str, list[Shape]] = {
    "gpt2": gpt2_shapes(),
    "narrow": gpt2_shapes(width=384, layers=2, vocabulary=256),
    "llama": small_llama_shapes(),
    "resnet50": resnet50_shapes(),
    "lora": [(8, 768), (768, 8)] * 100,
    "tiny": [(256,)] * 1000,
    # So little arithmetic that a step is all host time.
    "specks": [(8,)] * 1000,
}
