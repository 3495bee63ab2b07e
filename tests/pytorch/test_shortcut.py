"""An operator passes the dispatcher by only where that changes nothing."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import matmill
from matmill._ops import registration

OPERATORS = torch.ops.matmill
MATMUL, X = OPERATORS.matmul.default, torch.ones(2, 2)


def test_a_compiled_graph_does_not_enter_the_dispatcher(monkeypatch):
    @torch.compile(fullgraph=True)
    def function(x):
        q, scale = matmill.quantize(matmill.grouped_matmul([x], [x])[0], torch.int8)
        y = matmill.linear(q, q, x_scale=scale, weight_scale=scale, out_dtype=torch.float32)
        return matmill.ragged_matmul(y, x[None], torch.tensor([2]))

    function(X)
    monkeypatch.setattr(registration, "next_key", None)  # each kernel for autograd begins with it
    torch.testing.assert_close(function(X), 16 * X)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_of_real_tensors_sees_the_operator(pre_dispatch):
    graph = make_fx(lambda x: MATMUL(x, x), pre_dispatch=pre_dispatch)(X)
    assert MATMUL in [node.target for node in graph.graph.nodes]
    assert torch.equal(graph(3 * X), 18 * X)


def test_gradients_autocast_and_tensors_without_memory_still_work():
    assert MATMUL(X.clone().requires_grad_(), X).requires_grad
    with torch.autocast("cpu"):
        assert MATMUL(X, X).dtype == torch.bfloat16
    assert torch.equal(torch._from_functional_tensor(MATMUL(*map(torch._to_functional_tensor, (X, X)))), 2 * X)
    assert not MATMUL(torch._efficientzerotensor(2, 2), X).any()


def test_the_schema_still_holds():
    assert torch.equal(MATMUL(b=X, a=X, alpha=2, sm_limit=3), 4 * X)
    for arguments, keywords in [((X,), {}), ((X, X), {"out": X}), ((X, X), {"a": X}), ((X.numpy(), X.numpy()), {})]:
        with pytest.raises(RuntimeError, match="matmill::matmul"):
            MATMUL(*arguments, **keywords)
    with pytest.raises(RuntimeError, match="matmill::quantize"):
        OPERATORS.quantize.default(X, torch.int8, rows=128)
    with pytest.raises(RuntimeError, match="missing value for argument 'offsets'"):
        OPERATORS.ragged_matmul.default(X, X[None])
