"""Models that call `undivided.attention`, exported and then run by onnxruntime."""

import pytest
import torch

import undivided as ud
from undivided import masks

pytest.importorskip("onnxscript")
ort = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*axis name:UserWarning")

HEADS = 4
SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.0])
SINKS = torch.tensor([-1.0, 0.0, 1.0, 3.0])


class Calls(torch.nn.Module):
    """An export takes seconds, so one model holds many calls."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, x):
        return [call(x) for call in self.calls.values()]


def attend(**options):
    """A string names one of the inputs."""

    def call(x):
        given = {name: x.get(value, value) if isinstance(value, str) else value for name, value in options.items()}
        return ud.attention(given.pop("q", x["q"]), given.pop("k", x["k"]), given.pop("v", x["v"]), **given)

    return call


def inputs(batch, seq_q, seq_k):
    torch.manual_seed(seq_q)
    x = {
        "q": torch.randn(batch, seq_q, HEADS, 8),
        "k": torch.randn(batch, seq_k, 2, 8),
        "v": torch.randn(batch, seq_k, 2, 6),
        "mask": torch.rand(batch, 1, seq_q, seq_k) < 0.6,
        "bias": torch.randn(HEADS, seq_q, seq_k),
        "q_lengths": torch.randint(seq_q + 1, (batch,)),
        "kv_lengths": torch.linspace(seq_k, 0, batch).long(),
        "kv_starts": torch.ones(batch, dtype=torch.int32),
    }
    x["mask"][:, :, 0] = False
    x["bias"][0], x["bias"][1] = torch.finfo(torch.float32).min, -torch.inf
    return x


def export(calls, x, **options):
    model = Calls(calls).eval()
    return torch.onnx.export(model, kwargs={"x": x}, opset_version=23, verbose=False, **options).model_proto


def results(calls, model, x):
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    feed = {given.name: x[given.name.removeprefix("x_")].numpy() for given in session.get_inputs()}
    return dict(zip(calls, map(torch.from_numpy, session.run(None, feed)), strict=True))


def padded(x):
    q_pad = torch.arange(x["q"].shape[1]) >= x["q_lengths"][:, None]
    j = torch.arange(x["k"].shape[1])
    k_pad = (j >= x["kv_lengths"][:, None]) | (j < x["kv_starts"][:, None])
    pads = {"q": q_pad, "k": k_pad, "v": k_pad}
    poisoned = {name: x[name].masked_fill(pad[:, :, None, None], torch.nan) for name, pad in pads.items()}
    return attend(causal=True, q_lengths="q_lengths", kv_lengths="kv_lengths", kv_starts="kv_starts")(x | poisoned)


def with_batch_axes(x):
    q, k, v = (torch.stack([x[name], -x[name]]) for name in "qkv")
    return ud.attention(q, k, v, mask=x["mask"])


def as_dtype(dtype, **options):
    return lambda x: attend(**options)(x | {name: x[name].to(dtype) for name in "qkv"})


DOCUMENTS = masks.documents(torch.arange(70) // 30)
SCATTERED = masks.from_dense(torch.arange(70 * 70).view(70, 70) % 11 < 5)
# The first three need no mask at any size.
DYNAMIC = {
    "self": attend(k="q", v="q", causal=True),
    "top left": attend(causal="top_left", softcap=1.5, scale=0.7),
    "step": lambda x: ud.attention(x["q"][:, :1], x["k"], x["v"], causal=True),
    "bottom right": attend(causal=True, mask="mask"),
}
STATIC = {
    "heads first": lambda x: ud.attention(*(x[name].transpose(1, 2) for name in "qkv"), layout="bhsd", mask=x["mask"]),
    "window": attend(window=(2, 1), q_offset=1, scale=-0.5),
    "offsets": attend(causal=True, q_offset="q_lengths", scale=0.0),
    "query mask": lambda x: attend(mask=x["mask"][..., :1])(x),
    "bias": attend(bias="bias", mask="mask", causal="top_left"),
    "sinks": attend(sinks=SINKS, causal="top_left", softcap=2.0),
    "padding": padded,
    "batch axes": with_batch_axes,
    "intervals and bits": attend(k="q", v="q", mask=DOCUMENTS & SCATTERED),
    "blocks": attend(k="q", v="q", mask=masks.blocks(torch.arange(12).view(3, 4) % 3 < 2, (32, 20))),
    "cache, alibi": lambda x: ud.attention_with_cache(x["q"], x["k"], x["v"], x["kv_lengths"], alibi_slopes=SLOPES),
    "float16 with a float32 bias": as_dtype(torch.float16, bias="bias"),
    "float64": as_dtype(torch.float64, bias=torch.full((70, 1), torch.finfo(torch.float64).min, dtype=torch.float64)),
}


@pytest.fixture(scope="module")
def dynamic_model():
    b, s, t = "batch", "queries", "keys"
    shapes = {"q": (b, s, None, None), "k": (b, t, None, None), "v": (b, t, None, None), "mask": (b, None, s, t)}
    x = inputs(3, 5, 7)
    return export(DYNAMIC, {name: x[name] for name in shapes}, dynamic_shapes={"x": shapes})


@pytest.fixture(scope="module")
def static_results():
    x = inputs(3, 70, 75)
    return x, results(STATIC, export(STATIC, x), x)


@pytest.mark.parametrize("sizes", [(3, 5, 7), (2, 9, 4), (1, 1, 1), (2, 70, 70)], ids=str)
def test_one_export_serves_every_size(dynamic_model, sizes):
    x = inputs(*sizes)
    torch.testing.assert_close(results(DYNAMIC, dynamic_model, x), {name: call(x) for name, call in DYNAMIC.items()})


def test_each_call_is_one_standard_node_with_a_mask_only_if_it_needs_one(dynamic_model):
    pytest.importorskip("onnx").checker.check_model(dynamic_model, full_check=True)
    assert {node.domain for node in dynamic_model.graph.node} == {""}
    assert [len(node.input) for node in dynamic_model.graph.node if node.op_type == "Attention"] == [3, 3, 3, 4]


@pytest.mark.parametrize("name", STATIC)
def test_options_keep_their_meaning(static_results, name):
    x, got = static_results
    tolerance = 3e-3 if got[name].dtype == torch.float16 else 1e-5
    torch.testing.assert_close(got[name], STATIC[name](x), atol=tolerance, rtol=0)


def paged(x):
    one = x["kv_starts"][:1]
    given = {"kv_lengths": one, "block_table": one[None], "tree_mask": x["q"][0, :, 0] > 0}
    return ud.attention_varlen(x["q"][0], x["k"], x["v"], x["kv_starts"], **given)


def appending(x):
    return ud.attention_with_cache(x["q"], x["k"], x["v"], x["kv_starts"], k=x["k"][:, :1], v=x["v"][:, :1])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (as_dtype(torch.float8_e4m3fn, return_lse=True, dropout=0.1), "no return_lse and no dropout and no FP8"),
        (paged, "no block_table and no cu_seqlens_q and no tree_mask"),
        (appending, "cannot write to a cache"),
    ],
)
def test_what_the_operator_lacks_is_named(call, words):
    with pytest.raises(torch.onnx.OnnxExporterError, match=words):
        export({"call": call}, inputs(2, 3, 4))


@pytest.mark.filterwarnings("ignore")
def test_the_torchscript_exporter_is_told_what_would_do(tmp_path):
    with pytest.raises(NotImplementedError, match="dynamo=True"):
        torch.onnx.export(Calls({"call": attend()}), (inputs(2, 3, 4), {}), tmp_path / "model.onnx", dynamo=False)


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_keeps_our_operator(strict):
    program = torch.export.export(Calls({"call": attend()}), (inputs(2, 3, 4),), strict=strict)
    assert torch.ops.undivided.attention.default in [node.target for node in program.graph.nodes]
