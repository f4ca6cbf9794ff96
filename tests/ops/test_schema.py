"""The extended operators, which carry options that the released ones lack. Here some released ones play that part."""

import io

import pytest
import torch

import undivided as ud
from undivided.backends import blockwise
from undivided.core.problem import Options, Problem
from undivided.core.spec import Spec
from undivided.ops import schema


class Attention(torch.nn.Module):
    def forward(self, q, sinks):
        return ud.attention(q, q, q, causal=True, sinks=sinks, softcap=1.5, backend="blockwise")


@pytest.fixture
def inputs(monkeypatch):
    """Sinks and the softcap reach the operator only through its trailing arguments."""
    monkeypatch.setattr(schema, "_TENSORS", tuple(name.replace("sinks", "unused") for name in schema._TENSORS))
    monkeypatch.setattr(schema, "_VALUES", {name.replace("softcap", "unused"): "" for name in schema._VALUES})
    monkeypatch.setattr(schema, "_LATER_TENSORS", ("sinks",))
    monkeypatch.setattr(schema, "_LATER_VALUES", ("softcap",))
    torch.manual_seed(0)
    torch.compiler.reset()
    return torch.randn(2, 7, 3, 8, requires_grad=True), torch.randn(3, requires_grad=True)


def with_gradients(function, inputs):
    out = function(*inputs)
    return out, *torch.autograd.grad(out.sin().sum(), inputs)


def test_compiled(inputs):
    compiled = torch.compile(Attention(), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, inputs), with_gradients(Attention(), inputs))


def test_exported_and_stored(inputs):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Attention(), inputs), file)
    loaded = torch.export.load(file)
    assert "undivided.attention_extended" in loaded.graph_module.code
    torch.testing.assert_close(with_gradients(loaded.module(), inputs), with_gradients(Attention(), inputs))


def test_mapped(inputs):
    q, sinks = inputs
    many = torch.stack([sinks, -sinks])
    expected = torch.stack([Attention()(q, each) for each in many])
    torch.testing.assert_close(torch.vmap(Attention(), (None, 0))(q, many), expected)


def test_a_call_without_later_options_keeps_to_the_released_operator():
    code = torch.export.export(Attention(), (torch.randn(2, 7, 3, 8), torch.randn(3))).graph_module.code
    assert "undivided.attention.default" in code


@pytest.mark.parametrize(
    ("description", "needs"),
    [("(1, '', {'temperature': 2.0})", "temperature"), ("(1, 'gates', {})", "gates"), ("(2, '', {})", "version 2")],
)
def test_a_program_of_a_later_release_is_refused(description, needs):
    q = torch.zeros(1, 2, 1, 8)
    problem = Problem(q, q, q, Options(1.0))
    released = schema.Settings.of(problem, "", needs_grad=False).arguments(problem.tensors())
    with pytest.raises(NotImplementedError, match=f"needs {needs}"):
        torch.ops.undivided.attention_extended(*released, [], description)


def test_every_optional_field_is_a_feature_that_the_reference_has():
    q = torch.zeros(1, 2, 1, 8)
    options = Options(1.0)._replace(**{name: 7 for name in Options._field_defaults if name != "axes"})
    problem = Problem(q, q, q, options, **dict.fromkeys(Problem._field_defaults, q) | {"score_tensors": (q,)})
    assert Spec.of(problem).features | {"fp8"} == blockwise.FEATURES


def test_a_feature_that_a_back_end_does_not_name_is_refused(monkeypatch):
    monkeypatch.setattr(blockwise, "FEATURES", blockwise.FEATURES - {"sinks"})
    q = torch.zeros(1, 2, 1, 8)
    assert ud.explain(q, q, q, sinks=torch.zeros(1), backend="blockwise").reasons == {"blockwise": ("takes no sinks",)}
