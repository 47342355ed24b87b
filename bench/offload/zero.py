"""`engine.step()` under ZeRO-Offload, in DeepSpeed itself: ours beside CPUAdam.

DeepSpeed's "device" is the CPU here. Its uploads are timed apart and left out, so what remains is the host's.
"""

import os
import sys
import time
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import compiled_optim as co
from bench.offload.contest import ADAMW, MAX_NORM, Side
from bench.offload.model import Weights
from bench.shared.errors import BenchError

ZERO2: dict[str, Any] = {"stage": 2}
ZERO3: dict[str, Any] = {"stage": 3, "stage3_param_persistence_threshold": 0}
ZERO3_WITH_WEIGHTS = {**ZERO3, "offload_param": {"device": "cpu"}}


class _Uploads(TorchFunctionMode):
    """Times the copies into the device's weights. One from fp32 includes its cast, as on a device."""

    def __init__(self, on_device: list[Tensor]) -> None:
        super().__init__()
        self._addresses = {tensor.untyped_storage().data_ptr() for tensor in on_device}
        self.seconds = 0.0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs or {})
        if (
            function is Tensor.copy_
            and self._addresses
            and args[0].untyped_storage().data_ptr() in self._addresses
        ):
            self.seconds += time.perf_counter() - start
        return result


def sides(zero: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> tuple[Side, Side]:
    return _side(True, zero, weights, gradients), _side(False, zero, weights, gradients)


def _side(is_ours: bool, zero: dict[str, Any], weights: list[Tensor], gradients: list[Tensor]) -> Side:
    deepspeed, model = _start(), Weights(weights)
    optimizer = (co.AdamW if is_ours else deepspeed.ops.adam.DeepSpeedCPUAdam)(model.parameters(), **ADAMW)
    bucket = max(weight.numel() for weight in weights)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": MAX_NORM,
        "bf16": {"enabled": True},
        "zero_optimization": {**zero, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": bucket},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if is_ours:
        co.use_in_deepspeed(engine, threads=torch.get_num_threads())  # As many as CPUAdam takes.
    flat = (
        engine.optimizer.bit16_groups_flat
        if zero["stage"] == 2
        else engine.optimizer.fp16_partitioned_groups_flat
    )
    device_seconds: list[float] = []

    def step() -> None:
        # The first step traces its kernel, on tensors that have no address.
        with _Uploads([] if "offload_param" in zero or not device_seconds else flat) as uploads:
            engine.step()
        device_seconds.append(uploads.seconds)

    return Side(
        step,
        lambda: map(deepspeed.utils.safe_get_full_fp32_param, model.parameters()),
        [optimizer] if is_ours else [],
        lambda: engine.backward(engine(gradients)),
        device_seconds,
        close=engine.destroy,  # Its hooks in autograd hold it, out of the collector's sight.
    )


def _start() -> Any:
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    try:
        import deepspeed
    except ImportError as error:
        raise BenchError(f"{error}: install deepspeed, or choose other rows with --only") from error
    # Otherwise it compiles collectives of its own, which one rank does not need.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed
