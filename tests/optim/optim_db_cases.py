"""torch's own table of optimizer inputs. It changes global settings, so it runs in a child process."""

import copy
import warnings

import pytest
import torch
from torch.testing._internal.common_optimizers import (
    OptimizerErrorEnum,
    _get_optim_inputs_including_global_cliquey_kwargs,
    optim_db,
)

import compiled_optim as co
from compiled_optim.state.stock import RULES

each_class = pytest.mark.parametrize("info", optim_db, ids=lambda info: info.optim_cls.__name__)


def train(optimizer, info):
    generator = torch.Generator().manual_seed(0)
    params = optimizer.param_groups[0]["params"]
    # RAdam changes its formula at the sixth step.
    for _ in range(8):
        targets = [torch.randn(p.shape, dtype=p.dtype, generator=generator) for p in params]

        def closure(targets=targets):
            for param, target in zip(params, targets, strict=True):
                grad = param.detach() - target
                param.grad = grad.to_sparse() if info.only_supports_sparse_grads else grad
            return sum(
                (p.detach() - t).abs().square().sum() / 2 for p, t in zip(params, targets, strict=True)
            )

        optimizer.step(closure)
    return params, optimizer.state_dict()["state"]


def build(cls, dtype, options):
    generator = torch.Generator().manual_seed(1)
    params = [
        torch.randn(shape, dtype=dtype, generator=generator).requires_grad_() for shape in [(5, 4), (1, 3)]
    ]
    return cls(params, **copy.deepcopy(options))


@each_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_every_configuration_equals_torch(info, dtype):
    stock, ours = info.optim_cls, getattr(co, info.optim_cls.__name__)
    has_rule = issubclass(stock, tuple(RULES))
    if stock.__name__ == "Muon" or (dtype.is_complex and not (has_rule and info.supports_complex)):
        assert issubclass(ours, stock)  # Our Muon multiplies more exactly, and is compared in test_muon.py.
        return
    inputs = _get_optim_inputs_including_global_cliquey_kwargs("cpu", dtype, info, skip=("differentiable",))
    assert inputs
    for options in (case.kwargs for case in inputs if not (dtype.is_complex and case.kwargs.get("fused"))):
        single = {name: False if name in ("foreach", "fused") else value for name, value in options.items()}
        expected = train(build(stock, dtype, single), info)
        compiled = [co.compile_step(build(cls, dtype, options), strict=has_rule) for cls in (ours, stock)]
        for optimizer in (build(ours, dtype, options), *compiled):
            with warnings.catch_warnings():
                warnings.simplefilter("error" if has_rule else "ignore", co.FallbackWarning)
                torch.testing.assert_close(
                    train(optimizer, info), expected, msg=lambda m, o=options: f"{o}: {m}"
                )
        if has_rule:
            assert {bucket.target for o in compiled for bucket in co.explain(o).buckets} == {"cpu"}


@each_class
@pytest.mark.filterwarnings("ignore::compiled_optim.FallbackWarning")
def test_every_error_input_is_refused_alike(info):
    ours = getattr(co, info.optim_cls.__name__)
    cases = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert cases
    # Our Muon takes convolutions and stacks.
    for case in (case for case in cases if "only supports 2D" not in case.error_regex):
        given = case.optimizer_error_input
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        if case.error_on is OptimizerErrorEnum.CONSTRUCTION_ERROR:
            with expect(case.error_type, match=case.error_regex):
                ours(given.params, **given.kwargs)
        else:
            optimizer = co.compile_step(ours(given.params, **given.kwargs))
            with expect(case.error_type, match=case.error_regex):
                optimizer.step()
