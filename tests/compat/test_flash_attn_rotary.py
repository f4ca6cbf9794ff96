"""`flash_attn.layers.rotary`, against products of complex numbers."""

import pytest
import torch
from torch.testing import assert_close

from support.flash import ints, offsets, randn, turned
from undivided.compat.flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb, apply_rotary_emb_torch

pytestmark = pytest.mark.usefixtures("seeded")
CLOSE = {"atol": 1e-5, "rtol": 1e-5}  # the module's angles are float32


@pytest.mark.parametrize("interleaved", [False, True])
def test_apply_rotary_emb(interleaved):
    x, angles = randn(2, 5, 2, 8, grad=True), randn(9, 2)
    tables = angles.cos(), angles.sin(), interleaved
    expected = torch.stack(
        [turned(x[b], angles, torch.arange(5) + start, interleaved) for b, start in enumerate((4, 1))]
    )
    gradient = torch.autograd.grad(expected, x, x)
    got = apply_rotary_emb(x, *tables, seqlen_offsets=ints(4, 1))
    assert_close((got, torch.autograd.grad(got, x, x)), (expected, gradient))
    assert_close(apply_rotary_emb(x, *tables, seqlen_offsets=4)[0], expected[0])
    flat = x.flatten(0, 1).clone()
    assert apply_rotary_emb(flat, *tables, True, ints(4, 1), offsets(5, 5), 5) is flat
    assert_close((flat.view_as(x), torch.autograd.grad(flat.view_as(x), x, x)), (expected, gradient))


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_rotation(interleaved):
    x, angles = randn(5, 2, 8), randn(5, 3)
    got = apply_rotary_emb_torch(x[None], angles.cos(), angles.sin(), interleaved)
    assert_close(got[0], turned(x, angles, torch.arange(5), interleaved))


def expected_heads(x, starts, interleaved, scale_base, table_rows):
    """Of heads 0 to 5, two each are q, k and v. Six of the eight channels turn."""
    channels = torch.arange(0, 6, 2, dtype=torch.float64)
    angles, rows = torch.arange(table_rows)[:, None] * 100.0 ** (-channels / 6), []
    for tokens, start in zip(x, starts, strict=True):
        positions = start + torch.arange(len(tokens))
        factors = torch.ones(len(tokens), 1, 8, dtype=torch.float64)
        if scale_base:
            of_pairs = ((channels + 2.4) / 8.4) ** ((positions[:, None] - table_rows // 2) / scale_base)
            factors[:, 0, :6] = of_pairs.repeat_interleave(2, 1) if interleaved else of_pairs.repeat(1, 2)
        q, k = turned(tokens[:, :4], angles, positions, interleaved).chunk(2, 1)
        rows.append(torch.cat([q * factors, k / factors, tokens[:, 4:]], 1))
    return torch.stack(rows)


def apart(module, q, kv, **options):
    q, kv = module(q, kv.unflatten(2, (2, 2)), **options)
    return torch.cat([q, kv.flatten(2, 3)], 2)


FORMS = {
    "qkv": lambda module, x, **options: module(x.unflatten(2, (3, 2)), **options).flatten(2, 3),
    "grouped": lambda module, x, **options: module(x, num_heads_q=2, **options),
    "slices": lambda module, x, **options: apart(module, x[:, :, :2], x[:, :, 2:], **options),
    "split": lambda module, x, **options: apart(module, *x.split([2, 4], 2), **options),
}


@pytest.mark.parametrize("is_leaf", [False, True])
@pytest.mark.parametrize(("interleaved", "scale_base"), [(False, None), (True, 16), (False, 16)])
@pytest.mark.parametrize("form", FORMS)
def test_the_module_rotates_in_place(form, interleaved, scale_base, is_leaf):
    module = RotaryEmbedding(6, 100, interleaved, scale_base)
    calls = ({"seqlen_offset": 2}, (2, 2), 7), ({"seqlen_offset": ints(4, 1), "max_seqlen": 9}, (4, 1), 9)
    for options, starts, table_rows in calls:
        x, upstream = randn(2, 5, 6, 8, grad=True), randn(2, 5, 6, 8)
        expected = expected_heads(x, starts, interleaved, scale_base, table_rows)
        gradient = torch.autograd.grad(expected, x, upstream)
        given = x if is_leaf else x.clone()
        got = FORMS[form](module, given, **options)
        assert_close((got, given, torch.autograd.grad(got, x, upstream)), (expected, expected, gradient), **CLOSE)


def test_the_module_compiles_on_the_parts_of_a_split():
    module, x, upstream = RotaryEmbedding(6, 100), randn(1, 5, 6, 8, grad=True), randn(1, 5, 6, 8)
    results = (
        torch.compile(lambda x: FORMS["split"](module, x.clone()), fullgraph=True, backend="aot_eager")(x),
        expected_heads(x, [0], False, None, 5),
    )
    assert_close(*((y, torch.autograd.grad(y, x, upstream)) for y in results), **CLOSE)


def test_the_modules_tables():
    module, x = RotaryEmbedding(6, 100).half(), randn(1, 300, 6, 8)
    assert not module.state_dict()
    with pytest.raises(ValueError, match=r"^max_seqlen "):
        module(x, seqlen_offset=ints(0), num_heads_q=2)
    with torch.inference_mode():
        got = module(x.clone(), num_heads_q=2)
    assert_close(got, expected_heads(x, [0], False, None, 300), atol=1e-4, rtol=0)
    table = module._cos_cached
    assert not table.is_inference()
    module(x[:, :9], num_heads_q=2)
    assert module._cos_cached is table
    module(x[:, :9].float(), num_heads_q=2)
    assert module._cos_cached.dtype == torch.float32


def test_some_channels_turn_under_autocast_to_another_dtype():
    x, angles = randn(2, 5, 2, 8).bfloat16(), randn(9, 2)
    expected = apply_rotary_emb(x, angles.cos().bfloat16(), angles.sin().bfloat16())
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(apply_rotary_emb(x, angles.cos().bfloat16(), angles.sin().bfloat16()), expected)
