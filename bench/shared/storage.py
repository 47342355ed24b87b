"""The keywords of each storage format that is measured."""

from typing import Any

import torch

FP8 = torch.float8_e4m3fn
STORAGE: dict[str, dict[str, Any]] = {
    "master": {"master_weights": True},
    "remainder": {"master_weights": "remainder"},
    "remainder-bf16": {"master_weights": "remainder", "state_dtype": torch.bfloat16},
    "remainder-fp8": {"master_weights": "remainder", "state_dtype": FP8},
    "stochastic-bf16": {"stochastic_rounding": True, "state_dtype": torch.bfloat16},
    "stochastic-fp8": {"stochastic_rounding": True, "state_dtype": FP8},
    "remainder-int8": {"master_weights": "remainder", "state_dtype": torch.int8},
    "stochastic-int8": {"stochastic_rounding": True, "state_dtype": torch.int8},
    "remainder-fp16": {"master_weights": "remainder", "state_dtype": torch.float16},
    "fp16-weights": {},
}
