"""Gives an eager model the dropout masks that the GE interpreter has just drawn."""

import copy
from unittest import mock

import torch

from tests.ascend.ge.ops import OPS, dropout


class SameMasks:
    def __init__(self, monkeypatch):
        self._drawn, self.replayed, real = {}, [], OPS["StatelessDropOutGenMask"]

        def recorded(*inputs, **attrs):
            self._drawn[inputs[-1][-1]] = real.compute(*inputs, **attrs)  # By the generator's offset.
            return self._drawn[inputs[-1][-1]]

        monkeypatch.setitem(OPS, "StatelessDropOutGenMask", real._replace(compute=recorded))

    def around(self, loss, compiled_model):
        """A loss for `Training`, whose other model replays the masks of the graph's last run."""

        def replaying(model, *batch):
            if model is compiled_model:
                return loss(model, *batch)
            count = []
            with torch.no_grad(), self._dropping(lambda x, p: count.append(p) or x):
                loss(copy.deepcopy(model), *batch)
            offsets = iter(sorted(self._drawn)[-len(count) :])

            def replay(x, p):
                mask = self._drawn[next(offsets)]
                self.replayed.append(tuple(mask.tolist()))
                return x * dropout.kept(mask, x.shape) / (1 - p)

            with self._dropping(replay):
                return loss(model, *batch)

        return replaying

    @staticmethod
    def _dropping(drop):
        def functional(x, p=0.5, training=True, inplace=False):
            return drop(x, p) if training and p else x

        def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
            scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
            seen = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
            scores = scores if seen is None else scores.masked_fill(~seen, -torch.inf)
            return functional(scores.softmax(-1), dropout_p) @ value

        return mock.patch.multiple(
            torch.nn.functional, dropout=functional, scaled_dot_product_attention=attention
        )
