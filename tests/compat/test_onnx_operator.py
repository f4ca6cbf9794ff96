"""`compat.onnx.attention` against the node tests and the reference implementation of the onnx package."""

import importlib

import pytest
import torch

from undivided.compat.onnx import attention

onnx = pytest.importorskip("onnx", minversion="1.23")  # earlier ones gave NaN for a query without keys
np = pytest.importorskip("numpy")

OUTPUTS = ("Y", "present_key", "present_value", "qk_matmul_output")


def node_tests():
    """`collect_testcases` would build those of every operator first, which takes 15 seconds."""
    importlib.import_module("onnx.backend.test.case.node.attention")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [case for case in cases if case.name.startswith("test_attention") and "_expanded" not in case.name]


def tensor(array):
    return torch.tensor(array.astype(np.float32)).bfloat16() if array.dtype.name == "bfloat16" else torch.tensor(array)


CASES = node_tests()


def test_the_node_tests_were_found():
    assert len(CASES) >= 80


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_attention_"))
def test_node(case):
    (node,), ((given, expected),) = case.model.graph.node, case.data_sets
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    if len(node.output) == len(OUTPUTS):
        attributes.setdefault("qk_matmul_output_mode", 0)
    given = iter(given)
    outputs = attention(*(tensor(next(given)) if name else None for name in node.input), **attributes)
    wanted = [output for output, name in zip(outputs, node.output, strict=False) if name]
    for got, reference in zip(wanted, expected, strict=True):
        # The reference rounds every step to the inputs' dtype, and we round once.
        rtol = max(case.rtol, 2 * torch.finfo(got.dtype).eps)
        torch.testing.assert_close(got, tensor(reference), rtol=rtol, atol=case.atol)


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


Q, K, V = draw(2, 4, 3, 8), draw(2, 2, 6, 8), draw(2, 2, 6, 5)
PAST = {"past_key": draw(2, 2, 2, 8), "past_value": draw(2, 2, 2, 5)}
LENGTHS = torch.tensor([6, 2])


@pytest.mark.parametrize("mode", [1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"attn_mask": draw(3, 4) > 0, "nonpad_kv_seqlen": LENGTHS, "is_causal": 1},
        {"attn_mask": draw(4, 3, 5), "left_window_size": 1, "right_window_size": 1, **PAST},
        {"attn_mask": draw(3, 1)},
        {"attn_mask": draw(6).mul(2).to(torch.int8), "scale": 0.0},
        {"nonpad_kv_seqlen": LENGTHS, "right_window_size": 0},
        {"is_causal": 1, "right_window_size": 2, **PAST},
    ],
    ids="-".join,
)
def test_what_the_node_tests_leave_out(options, mode):
    reference = importlib.import_module("onnx.reference.ops.op_attention")._compute_attention
    options = {"Q": Q, "K": K, "V": V, "softcap": 1.5, "qk_matmul_output_mode": mode, **options}
    expected = reference(**{name: x.numpy() if torch.is_tensor(x) else x for name, x in options.items()})
    torch.testing.assert_close(attention(**options), tuple(map(tensor, expected)))


def test_scores_are_computed_only_on_request_and_mode_0_is_before_the_cap():
    _, key, value, scores = attention(Q, K, V)
    assert (key.data_ptr(), value.data_ptr(), scores) == (K.data_ptr(), V.data_ptr(), None)
    scores = attention(Q, K, V, scale=2.0, softcap=1.0, qk_matmul_output_mode=0)[3]
    torch.testing.assert_close(scores, 2 * Q @ K.repeat_interleave(2, 1).mT)


def test_v_may_have_its_own_dtype():
    out, _, value, _ = attention(Q.half(), K.half(), V)
    assert value.dtype == torch.float32
    torch.testing.assert_close(out, attention(Q.half().float(), K.half().float(), V)[0].half())


FLAT = {"Q": draw(2, 3, 32), "K": draw(2, 6, 16), "V": draw(2, 6, 10)}


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"Q": Q[0]}, "Q, K and V"),
        ({"K": K.double()}, "K must"),
        ({"q_num_heads": 3}, "q_num_heads"),
        ({**FLAT, "q_num_heads": 4}, "kv_num_heads"),
        ({**FLAT, "q_num_heads": 5, "kv_num_heads": 2}, "Q must"),
        ({"attn_mask": draw(3, 7)}, "attn_mask"),
        ({"attn_mask": draw(2, 3, 6)}, "attn_mask"),
        ({"past_key": PAST["past_key"]}, "only past_key"),
        ({**PAST, "past_value": V}, "past_value"),
        ({**PAST, "nonpad_kv_seqlen": LENGTHS}, "nonpad_kv_seqlen"),
        ({"nonpad_kv_seqlen": LENGTHS[:1]}, "nonpad_kv_seqlen"),
        ({"is_causal": "top_left"}, "is_causal"),
        ({"left_window_size": -2}, "left_window_size"),
        ({"softmax_precision": 7}, "softmax_precision"),
        ({"qk_matmul_output_mode": 4}, "qk_matmul_output_mode"),
    ],
)
def test_bad_input_is_named(options, name):
    with pytest.raises((TypeError, ValueError), match=name):
        attention(**{"Q": Q, "K": K, "V": V} | options)
