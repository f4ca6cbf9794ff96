"""Score functions that between them use every kind of operation, random ones, and those that a case can name."""

import math

import torch
import torch.nn.functional as F

import undivided as ud

# x has floats and two axes, and n integers and one.
FUNCTIONS = {
    "arithmetic": lambda s, b, h, p, j, x, n: (1 - s) * 2 / (3 + j) + 2 / (s * s + 1) - (-s) ** 2 + 2.0**-s,
    "integers": lambda s, b, h, p, j, x, n: (
        s + (p - j) // 2 + (p - j) % 3 + (j << 1) + (p >> 1) + (p ^ j) + 7 // (j + 1)
    ),
    "division": lambda s, b, h, p, j, x, n: s + torch.div(p - j, 2, rounding_mode="trunc") + torch.fmod(p - j, j + 1),
    "logic": lambda s, b, h, p, j, x, n: torch.where(
        (p > j) & ~(b == 1) | torch.logical_xor(h < 1, j >= 3), s, -math.inf
    ),
    "numbers": lambda s, b, h, p, j, x, n: s + torch.where(p > j, 0.5, 0.25) + torch.where(p > j, 1, s) + (p != j) * s,
    "functions": lambda s, b, h, p, j, x, n: s.tanh().exp().log1p().sqrt().erf().sigmoid().exp2().rsqrt().cos().abs(),
    "activations": lambda s, b, h, p, j, x, n: F.gelu(s, approximate="tanh") + F.silu(s) + F.softplus(s) + F.relu(s),
    "more": lambda s, b, h, p, j, x, n: F.logsigmoid(s) + F.elu(s) + F.leaky_relu(s, 0.1) + F.hardtanh(s) + F.mish(s),
    "bounds": lambda s, b, h, p, j, x, n: (
        s.clamp(-1, 0.5) + torch.clamp(j, min=1) + torch.max(s, x[h, j]) + s.clamp_min(0)
    ),
    "constants": lambda s, b, h, p, j, x, n: (
        torch.maximum(s, torch.tensor(0.5)) + torch.full_like(s, 0.1) * s.new_ones(())
    ),
    "casts": lambda s, b, h, p, j, x, n: (p - j).to(s.dtype) / 3 + (3 * s).long() + s.bfloat16().to(s) + j.bool().int(),
    "tables": lambda s, b, h, p, j, x, n: s + x[h][j] + x[-1, p] + x[h, 0] + x[n[j], n[p]],
    "sizes": lambda s, b, h, p, j, x, n: s * x.shape[1] + (p * j).clamp(0, x.size(-1) - 2) + x.numel() + x.ndim,
    "fill": lambda s, b, h, p, j, x, n: (
        s.masked_fill(p > j, 2.0) + torch.lerp(s, x[h, j], 0.25) + torch.add(s, j, alpha=2)
    ),
    "no score": lambda s, b, h, p, j, x, n: p - j,
    "a number": lambda s, b, h, p, j, x, n: 1.5,
}
MORE_FUNCTIONS = {
    "powers": lambda s, b, h, p, j, x, n: (
        s**3 / 9 + (s * s + 1) ** x[h, j].tanh() + (x[h, p].tanh() - 2) ** (j % 3) / 9 + (p % 3) ** (j % 4) / 8
    ),
    "rounding": lambda s, b, h, p, j, x, n: s + ((p - j) / 4).round() % 3 + x[h, j].floor() + (j / 4).ceil() // 2 % 1.5,
    "signs": lambda s, b, h, p, j, x, n: s.sign() * s * s + (p - j).sign() + x[h, j].signbit() + s.isnan(),
    "angles": lambda s, b, h, p, j, x, n: (
        s.atan() + s.tanh().mul(0.9).asin() + torch.atan2(s, x[h, j].exp()) + (p - j).sin()
    ),
    "logarithms": lambda s, b, h, p, j, x, n: (
        torch.logaddexp(s, x[h, p]) + (j + 1).log2() + (p.abs() + 2).log10() + s.tanh().expm1()
    ),
    "buckets": lambda s, b, h, p, j, x, n: s + x[h, ((p - j).abs().clamp(min=1).log() / math.log(7.3) * 2).long()],
    "pairs": lambda s, b, h, p, j, x, n: s * x[p, j].sigmoid() + x[h, (s * 0).long() + j % 2],
    "narrow integers": lambda s, b, h, p, j, x, n: (
        s + (j * 37).to(torch.int8) / 99 + (n[j] * n[p] - 1).to(torch.uint8) / 99
    ),
    "wide integers": lambda s, b, h, p, j, x, n: (
        s + ((p << 35) + j) // (n[j].long() + (1 << 33)) % 3 + (p * j << 20) % (j + 5) / 99
    ),
}


UNARY = (
    torch.tanh,
    torch.sin,
    torch.sigmoid,
    torch.abs,
    torch.neg,
    F.softplus,
    lambda x: x * 0.7,
    lambda x: x.clamp(-1, 1),
)
BINARY = (
    torch.add,
    torch.sub,
    torch.mul,
    torch.maximum,
    lambda x, y: x / (1 + y * y),
    lambda x, y: torch.where(x > y, x, -y),
)


def drawn(rng, depth):
    """For floats x of three axes and y of two."""
    if depth == 0:
        return rng.choice([
            lambda s, b, h, p, j, x, y: s,
            lambda s, b, h, p, j, x, y: x[b, h, p],
            lambda s, b, h, p, j, x, y: x[b, h, j],
            lambda s, b, h, p, j, x, y: y[h, p - j],
            lambda s, b, h, p, j, x, y: (p - j).to(s.dtype) / 7,
        ])  # fmt: skip
    operation = rng.choice(rng.choice([UNARY, BINARY, BINARY]))
    parts = [drawn(rng, rng.randrange(depth)) for _ in range(1 if operation in UNARY else 2)]
    return lambda *given: operation(*(part(*given) for part in parts))


@ud.scores.function
def additive(score, b, h, p, j, gate, table, slopes):
    """A gradient for each way to sum."""
    return score + gate[b, h, p] - gate[b, h, j] * 0.5 + table[h, j - p] - slopes[h] * (p - j).abs() / 300


@ud.scores.function
def entangled(score, b, h, p, j, gate, table, slopes):
    """Its derivatives read the score, and it hides some keys."""
    mixed = torch.tanh(score * slopes[h]) * table[h, j - p] + gate[b, h, p] * gate[b][h][j]
    return torch.where((p + 2 * j + h) % 5 == 0, -torch.inf, mixed)


@ud.scores.function
def capped(score, b, h, p, j, gate, table, slopes):
    return 3 * torch.tanh(score / 3) + table[h, p - j].detach()


@ud.scores.function
def gated(score, b, h, p, j, gate, table, slopes):
    """Loads for each query and for each key. One of their gradients reads the score, and it hides some keys."""
    return torch.where((p + j + h) % 7 == 3, -torch.inf, score * gate[b, h, j].sigmoid() + gate[b, h, p])


NAMED = {"additive": additive, "capped": capped, "gated": gated}


def named(name, sequences, heads, keys, draw):
    """One of `NAMED`, or "relative". Only a tensor of three axes goes by the sequence, and some indices are clamped."""
    if name == "relative":
        return ud.scores.relative(draw(heads, keys + 1), keys // 2)
    return NAMED[name](draw(sequences, heads, keys * 3 // 4 + 1), draw(heads, 99), draw(heads))
