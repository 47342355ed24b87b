"""Rules that look beyond one tensor or one step, and their steps as plain loops."""

import torch

import compiled_optim as co
from tests.support.twins import give_gradients


class TotalRule(co.Rule):
    """One total depends on the other."""

    def update(self, param, grad, *, lr):
        unit = grad / self.total(grad * grad).sqrt()
        return (param - lr * unit * (1 + self.total(unit * param).abs()),)


class GroupRule(co.Rule):
    state_keys = ("start",)
    group_keys = ("distance",)

    def initial(self, group):
        return {"start": lambda weight: weight}

    def update(self, param, grad, start, *, lr, distance):
        distance = torch.maximum(distance, self.total((param - start) ** 2).sqrt())
        return param - lr * distance * grad, start, distance


class PeriodicRule(co.Rule):
    state_keys = ("gram", "inverse")
    state_shapes = dict.fromkeys(state_keys, lambda shape: (shape[0], shape[0]))

    def initial(self, group):
        return {"inverse": lambda weight: torch.eye(len(weight))}

    def update(self, param, grad, gram, inverse, *, lr, step):
        gram = gram + grad @ grad.T
        inverse = torch.where(step % 3 == 0, torch.linalg.inv_ex(gram + torch.eye(len(gram)))[0], inverse)
        return param - lr * (inverse @ grad), gram, inverse


CASES = {"total": TotalRule, "group": GroupRule, "periodic": PeriodicRule}


class Total(co.RuleOptimizer):
    rule = TotalRule


class Group(co.RuleOptimizer):
    rule = GroupRule


class Periodic(co.RuleOptimizer):
    rule = PeriodicRule


def make(case, params, **options):
    groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0.25}]
    defaults = {"lr": 0.5, **({"distance": 0.1} if case == "group" else {})}
    return {"total": Total, "group": Group, "periodic": Periodic}[case](groups, defaults, **options)


class PlainSteps:
    """Steps the parameters and groups of an optimizer from `make`, with none of our code."""

    def __init__(self, optimizer):
        self.optimizer, self._state = optimizer, {}

    def train(self, steps):
        for index in steps:
            torch.manual_seed(index)
            give_gradients([param for group in self.optimizer.param_groups for param in group["params"]])
            self.step()
        return self

    @torch.no_grad()
    def step(self):
        groups = self.optimizer.param_groups
        rows = [(p, group) for group in groups for p in group["params"] if p.grad is not None]
        getattr(self, f"_{type(self.optimizer).__name__.lower()}")(rows)

    def _total(self, rows):
        norm = sum(p.grad.square().sum() for p, _ in rows).sqrt()
        gain = 1 + sum((p.grad / norm * p).sum() for p, _ in rows).abs()
        for param, group in rows:
            param -= group["lr"] * gain * param.grad / norm

    def _group(self, rows):
        travelled = sum((p - self._state.setdefault(p, p.clone())).square().sum() for p, _ in rows).sqrt()
        for param, group in rows:
            group["distance"] = max(group["distance"], travelled.item())
            param -= group["lr"] * group["distance"] * param.grad

    def _periodic(self, rows):
        for param, group in rows:
            eye = torch.eye(len(param), dtype=param.dtype)
            count, gram, inverse = self._state.get(param, (0, 0, eye))
            count, gram = count + 1, gram + param.grad @ param.grad.T
            inverse = inverse if count % 3 else torch.linalg.inv(gram + eye)
            param -= group["lr"] * inverse @ param.grad
            self._state[param] = count, gram, inverse
