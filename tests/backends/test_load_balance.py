"""How the Hopper back end shares out work that would leave SMs idle, on a driver that only records."""

import pytest
import torch

import undivided as ud
from support.fake_gpu import fake_gpu


def launched(batch, seq, heads, kv_heads, **options):
    """The fields of the forward kernel and of the backward's, of which the last runs by keys."""
    q, k = (torch.empty(batch, seq, x, 128, dtype=torch.bfloat16, requires_grad=True) for x in (heads, kv_heads))
    with fake_gpu() as gpu:
        out = ud.attention(q, k, k, backend="hopper", **options)
        torch.autograd.grad(out, q, torch.empty_like(out))
    return [x.fields() for x in gpu.launches if x.name.startswith(("undivided_forward_", "undivided_backward_"))]


@pytest.mark.parametrize(
    ("batch", "seq", "options", "parts"),
    [
        (1, 4224, {}, 1),  # two whole waves
        (5, 1300, {}, 2),  # three waves and a third
        (1, 4500, {"causal": True}, 4),  # its longest tile would outlast all else
        (1, 4224, {"window": (256, 0)}, 1),  # as even as without a window
        (64, 256, {"causal": True}, 1),  # the parts would cost more than the tiles
    ],
)
def test_grouped_heads_are_shared_out_where_it_pays(batch, seq, options, parts):
    *_, backward = launched(batch, seq, 32, 8, **options)
    assert backward["heads_per_tile"][0] == 4 // parts


def test_the_memory_of_parts_is_bounded_once_the_sms_are_busy():
    _, backward = launched(1, 32768, 64, 8, causal=True)
    assert backward["heads_per_tile"][0] == 4


@pytest.mark.parametrize(("seq", "is_long"), [(512, False), (4096, True)])
def test_only_long_calls_draw_their_first_tickets(seq, is_long):
    assert [fields["call.schedule.is_long"][0] for fields in launched(1, seq, 16, 16)] == [is_long] * 2
