"""A random mask of each form for a case, beside booleans that say the same and are made without `undivided.masks`."""

import math
import operator
import random

import torch

from undivided import masks

SQUARE_FORMS = ("documents", "line", "image")  # for as many queries as keys
FORMS = ("dense", "intervals", "prefix", "function", *SQUARE_FORMS)
BITS = ("noise", "tiles", "dense", "function")  # which the kernels read as bits alone
_JOINS = {"&": operator.and_, "|": operator.or_}
BLOCK_FORMS = ("blocks", "blocks", "blocks", "blocks & prefix", "blocks & intervals")  # which keep the size of a block


def draw_form(rng, square):
    """A boolean tensor ("noise" or "tiles"), one of `FORMS`, or two of those as in "prefix & line"."""
    forms = [form for form in FORMS if square or form not in SQUARE_FORMS]
    first, second = rng.sample(forms, 2)
    return rng.choice(["noise", "tiles", first, first, first, f"{first} {rng.choice('&|')} {second}"])


class DrawnMasks:
    """`noise` is the tensor that `calls.options_of` drew. A mask takes its axes where its form allows."""

    def __init__(self, case, noise, block=None):
        self.case, self.noise, self.device, self.block = case, noise, noise.device, block
        self.rng, self.generator = random.Random(case.seed), torch.Generator().manual_seed(case.seed)
        self.batch = case.batch if isinstance(case.batch, tuple) else (case.batch,)
        *self.own_batch, self.own_heads, _, _ = noise[(None,) * (len(self.batch) + 3 - noise.dim())].shape
        self.i, self.j = torch.arange(case.seq_q, device=self.device)[:, None], torch.arange(case.seq_k).to(self.device)

    def make(self, form):
        """What the call gets, and what the oracle does."""
        if " " not in form:
            return getattr(self, f"_{form}")()
        first, join, second = form.split()
        return tuple(map(_JOINS[join], self.make(first), self.make(second)))

    def _integers(self, low, high, *shape):
        return torch.randint(low, high + 1, shape, generator=self.generator).to(self.device)

    def _noise(self):
        return self.noise, self.noise

    def _tiles(self):
        """Empty, partial and full ones."""
        noise, size = torch.atleast_2d(self.noise), self.rng.choice([50, 64, 128, 256])
        state = self._integers(0, 2, *noise.shape[:-2], *(-(-n // size) for n in noise.shape[-2:]))
        state = state.byte()[..., self.i[: noise.shape[-2]] // size, self.j[: noise.shape[-1]] // size]
        visible = (state == 2) | ((state == 1) & noise)
        return visible, visible

    def _dense(self):
        visible = self._tiles()[0]
        return masks.from_dense(visible), visible

    def _blocks(self):
        rows, keys = self.block
        shape = *self.own_batch, self.own_heads, -(-self.case.seq_q // rows), -(-self.case.seq_k // keys)
        selection = self._integers(0, 9, *shape) < self.rng.choice([1, 4, 9])
        return masks.blocks(selection, self.block), selection[..., self.i // rows, self.j // keys]

    def _intervals(self):
        """Neighbouring keys share theirs in runs, or no tile would be empty or full."""
        seq_q, run = self.case.seq_q, self.rng.choice([1, 29, 200])
        shape = *self.own_batch, self.own_heads, self.case.seq_k // run + 1, self.rng.randint(1, 4)
        starts = self._integers(-seq_q // 4, seq_q, *shape)[..., self.j // run, :]
        ends = starts + self._integers(-2, seq_q // 2 + 1, *shape)[..., self.j // run, :]
        hidden = (starts[..., None, :, :] <= self.i[..., None]) & (self.i[..., None] < ends[..., None, :, :])
        return masks.intervals(starts, ends), ~hidden.any(-1)

    def _prefix(self):
        case = self.case

        def each(values):
            return torch.tensor(values).expand(math.prod(self.batch)).reshape(*self.batch, 1, 1, 1).to(self.device)

        if case.q_offset is not None or case.causal == "top_left":
            offset = each(case.q_offset or 0)
        else:
            offset = each(case.kv_lengths or case.seq_k) - each(case.q_lengths or case.seq_q)
        lengths = self._integers(0, case.seq_k, *self.own_batch)
        return masks.prefix(lengths), (self.j < lengths[..., None, None, None]) | (self.j <= self.i + offset)

    def _function(self):
        batch, width = self.own_batch[0] if len(self.batch) == 1 else 1, self.rng.choice([3, 100, 260])

        def stripes(b, h, i, j):
            return (i // width + j // width + h + 2 * b) % 3 != 1

        sizes = {"batch": batch, "heads": self.own_heads, "device": self.device}
        b, h = (torch.arange(n, device=self.device)[:, None, None] for n in (batch, self.own_heads))
        visible = stripes(b[..., None], h, self.i, self.j)
        return masks.from_function(stripes, self.case.seq_q, self.case.seq_k, **sizes), visible

    def _documents(self):
        ends = self._integers(0, self.case.seq_k, *self.own_batch, 1, self.rng.randint(1, 8))
        ids = (self.i >= ends).sum(-1)
        return masks.documents(ids), ids[..., None, :, None] == ids[..., None, None, :]

    def _line(self):
        return self._boxes([self.case.seq_k])

    def _image(self):
        tokens = self.case.seq_k
        height = self.rng.choice([n for n in range(1, tokens + 1) if tokens % n == 0])
        return self._boxes([height, tokens // height])

    def _boxes(self, shape):
        kernel, visible = [self.rng.randint(1, size) for size in shape], True
        for axis, (size, box) in enumerate(zip(shape, kernel, strict=True)):
            query, key = (x // math.prod(shape[axis + 1 :]) % size for x in (self.i, self.j))
            corner = (query - box // 2).clamp(0, size - box)
            visible = visible & (corner <= key) & (key < corner + box)
        return masks.neighborhood(shape, kernel), visible
