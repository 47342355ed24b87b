"""An optimizer under test beside torch's single-tensor one, on equal weights and gradients."""

import copy
import io

import torch

import compiled_optim as co
from bench.shared.lion import Lion as PlainLion
from tests.support.plain import PlainFusedAdam, PlainLamb

SHAPES = [(7, 5), (33,), (), (1,), (0, 3), (2, 3, 4)]
# Rounding accumulates over 100 steps; one wrong term in a formula is at least 1e-3 here.
TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12, torch.complex64: 2e-5}


def parameters(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    return [torch.nn.Parameter(torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]


def clones(params):
    return [torch.nn.Parameter(p.detach().clone(memory_format=torch.contiguous_format)) for p in params]


def give_gradients(params):
    for param in params:
        param.grad = torch.randn_like(param)


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        give_gradients(param for group in optimizer.param_groups for param in group["params"])
        optimizer.step()
    return optimizer


def reference(name, params, **options):
    """torch's single-tensor path. For what torch lacks, a plain loop."""
    options = {key: value for key, value in options.items() if key not in ("capturable", "fused", "foreach")}
    if plain := {"Lion": PlainLion, "Lamb": PlainLamb, "FusedAdam": PlainFusedAdam}.get(name):
        return plain(params, **options)
    return getattr(torch.optim, name)(params, foreach=False, **options)


class Twins:
    def __init__(self, name="AdamW", params=None, *, target="cpu", library=co, strict=True, **options):
        options.setdefault("lr", 1e-2)
        max_grad_norm = options.pop("max_grad_norm", None)
        self.params = parameters() if params is None else params
        self.expected = clones(self.params)
        self.optimizer = getattr(library, name)(self.params, **copy.deepcopy(options))
        self.reference = reference(name, self.expected, **options)
        if target is not None:
            co.compile_step(self.optimizer, target, max_grad_norm, strict)
        self.run = lambda: self.optimizer.step()
        self.schedulers = []

    @property
    def both(self):
        return self.optimizer, self.reference

    def schedule(self, scheduler, **options):
        self.schedulers += [scheduler(optimizer, **options) for optimizer in self.both]
        return self

    def add_group(self, params, **options):
        expected = clones(params)
        self.optimizer.add_param_group({"params": params, **options})
        self.reference.add_param_group({"params": expected, **options})
        self.params, self.expected = self.params + params, self.expected + expected

    def step(self, times=1, missing=(), gradient=torch.randn_like):
        for _ in range(times):
            for index, (param, expected) in enumerate(zip(self.params, self.expected, strict=True)):
                param.grad = None if index in missing else gradient(param)
                expected.grad = None if index in missing else param.grad.clone()
            self.run()
            self.reference.step()
            for scheduler in self.schedulers:
                scheduler.step()
        return self

    def check(self, tolerance=None):
        for param, expected in zip(self.params, self.expected, strict=True):
            bound = tolerance or TOLERANCE[param.dtype]
            close = {"rtol": bound, "atol": bound, "equal_nan": True, "check_device": False}
            torch.testing.assert_close(param, expected, **close)
            state, wanted = self.optimizer.state.get(param), self.reference.state.get(expected)
            if state and wanted and "step" not in wanted and self.optimizer.defaults.get("capturable"):
                state = {key: value for key, value in state.items() if key != "step"}  # torch's SGD has none.
            if not state and isinstance(self.reference, PlainLion):
                continue  # The plain Lion makes its state up front.
            assert list(state or ()) == list(wanted or ())
            torch.testing.assert_close(state or {}, wanted or {}, **close)
        return self

    @property
    def report(self):
        return co.explain(self.optimizer)


def snapshot(optimizer):
    params = [p.detach().clone() for group in optimizer.param_groups for p in group["params"]]
    return params, copy.deepcopy(optimizer.state_dict()["state"])


def assert_unchanged(optimizer, before):
    torch.testing.assert_close(snapshot(optimizer), before, rtol=0, atol=0)


class CountingBackend:
    """Counts the graphs that Dynamo hands to a real backend."""

    def __init__(self, backend="inductor"):
        self.backend, self.graphs = torch._dynamo.lookup_backend(backend), 0

    def __call__(self, gm, inputs):
        compiled = self.backend(gm, inputs)
        self.graphs += 1
        return compiled
