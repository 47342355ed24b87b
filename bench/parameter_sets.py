"""The shapes of the parameter sets."""

Shape = tuple[int, ...]


def gpt2_small_shapes() -> list[Shape]:
    width, vocabulary, positions, layers = 768, 50257, 1024, 12

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    layer_norm: list[Shape] = [(width,), (width,)]
    attention = linear(width, 3 * width) + linear(width, width)
    mlp = linear(width, 4 * width) + linear(4 * width, width)
    block = layer_norm + attention + layer_norm + mlp
    return [(vocabulary, width), (positions, width), *block * layers, *layer_norm]


PARAMETER_SETS: dict[str, list[Shape]] = {
    "gpt2": gpt2_small_shapes(),
    "lora": [(8, 768), (768, 8)] * 100,
    "tiny": [(256,)] * 1000,
}
