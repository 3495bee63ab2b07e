"""Bad input gets an error that names its cause, and `out` is left alone."""

import pytest
import torch
from support.tensors import blank
from torch._subclasses import FakeTensorMode

import matmill

I32 = torch.int32


def freed(x):
    view = x[1:]
    x.untyped_storage().resize_(0)
    return view


def integers(t):
    return {"a": t(3, 4, dtype=I32), "b": t(4, 5, dtype=I32), "out": t(3, 5, dtype=I32)}


# Each changes a good call of (3, 4) by (4, 5), given a function that makes tensors.
REFUSALS = [
    (ValueError, r"a has shape \(3, 4\) and b has shape \(6, 5\).*\(4\).*\(6\)", lambda t: {"b": t(6, 5)}),
    (ValueError, r"a has shape \(\), but needs at least one", lambda t: {"a": t()}),
    (ValueError, "do not broadcast: 2 and 3", lambda t: {"a": t(2, 3, 4), "b": t(3, 4, 5)}),
    (ValueError, r"c has shape \(3, 4\), but must broadcast to .* \(3, 5\)", lambda t: {"c": t(3, 4)}),
    (ValueError, r"c has shape \(3, 4\)", lambda t: {"c": t(3, 4), "beta": 0}),
    (ValueError, r"bias has shape \(1, 3, 5\)", lambda t: {"bias": t(1, 3, 5)}),
    (ValueError, r"out has shape \(5, 3\), but must have .* \(3, 5\)", lambda t: {"out": t(5, 3)}),
    (ValueError, "overlap itself", lambda t: {"out": t(1, 5).expand(3, 5)}),
    (ValueError, "overlap itself", lambda t: {"out": t(32).as_strided((3, 5), (6, 4))}),
    (ValueError, "activation is 'tanh', but must be one of None, 'relu'", lambda t: {"activation": "tanh"}),
    (ValueError, "activation is 'none'", lambda t: {"activation": "none"}),
    (ValueError, "out is a lazily negated view", lambda t: {"out": torch._neg_view(t(3, 5))}),
    (ValueError, "alpha is 0.5.*int32 result needs a whole number", lambda t: integers(t) | {"alpha": 0.5}),
    (ValueError, "beta is inf", lambda t: integers(t) | {"c": t(3, 5, dtype=I32), "beta": float("inf")}),
    (ValueError, "'gelu', but an int32 result takes only 'relu'", lambda t: integers(t) | {"activation": "gelu"}),
    (
        TypeError,
        r"bias has dtype float32, but must have .* \(int32\)$",
        lambda t: integers(t) | {"bias": t(5, dtype=torch.float32)},
    ),
    (TypeError, "a has dtype float16 and b has dtype float32", lambda t: {"b": t(4, 5, dtype=torch.float32)}),
    (TypeError, "a has dtype torch.int64, but must be one of float16, bf", lambda t: {"a": t(3, 4, dtype=torch.int64)}),
    (TypeError, "a has dtype torch.int4, but must be", lambda t: {"a": t(3, 4, dtype=torch.int8).view(torch.int4)}),
    (TypeError, r"bias has dtype float64, .* \(float16\) or float32", lambda t: {"bias": t(5, dtype=torch.float64)}),
    (TypeError, "out has dtype float16, but out_dtype is float32", lambda t: {"out_dtype": torch.float32}),
    (TypeError, "out has dtype int32, but a product of float16", lambda t: {"out": t(3, 5, dtype=I32)}),
    (TypeError, "out_dtype is float8_e5m2, but", lambda t: {"out": None, "out_dtype": torch.float8_e5m2}),
    (TypeError, "out_dtype is 'half', but must be one of torch.float16", lambda t: {"out_dtype": "half"}),
    (TypeError, "b is a list, but must be a torch.Tensor", lambda t: {"b": [[1.0]]}),
    (TypeError, "a is a NoneType", lambda t: {"a": None}),
    (TypeError, "b is a ndarray", lambda t: {"b": t(4, 5).cpu().numpy()}),
    (TypeError, "a has no strided data", lambda t: {"a": t(3, 4).to_sparse()}),
    (TypeError, "a has no strided data to read, as its storage has been freed", lambda t: {"a": freed(t(4, 4))}),
    (ValueError, "alpha is 1e-09", lambda t: integers(t) | {"alpha": 1e-9}),
    (ValueError, "whole number below 2.53", lambda t: integers(t) | {"alpha": 2**53 + 1}),
    (TypeError, "alpha is a str, but must be a real number", lambda t: {"alpha": "2"}),
    (TypeError, "beta is a Tensor", lambda t: {"beta": t()}),
    (TypeError, "activation is <built-in", lambda t: {"activation": torch.relu}),
]


@pytest.mark.parametrize(("error", "message", "change"), REFUSALS, ids=[row[1] for row in REFUSALS])
@pytest.mark.parametrize("function", [matmill.matmul, matmill.explain, matmill.tune], ids=lambda f: f.__name__)
def test_refusals(function, error, message, change, device):
    def tensor(*shape, dtype=torch.float16):
        return torch.ones(shape, dtype=dtype, device=device)

    arguments = {"a": tensor(3, 4), "b": tensor(4, 5), "out": tensor(3, 5)} | change(tensor)
    before = None if arguments["out"] is None else arguments["out"].clone()
    with pytest.raises(error, match=message):
        function(**arguments)
    assert before is None or torch.equal(arguments["out"], before)


def test_linear_uses_its_own_names():
    with pytest.raises(ValueError, match=r"x has shape \(3, 4\) and weight has shape \(4, 5\).*the last of weight"):
        matmill.linear(torch.ones(3, 4), torch.ones(4, 5))


def test_explain_and_tune_name_the_keywords_that_they_take():
    for function in (matmill.explain, matmill.tune):
        with pytest.raises(TypeError, match="no keyword 'linear'; it takes those of matmul: c, alpha"):
            function(torch.ones(1), torch.ones(1), linear=True)


def test_a_tensor_without_data():
    with pytest.raises(ValueError, match="b is on meta"):
        matmill.matmul(torch.ones(2, 2), torch.ones(2, 2, device="meta"))


@pytest.mark.gpu
def test_tensors_on_two_devices():
    with pytest.raises(ValueError, match="a is on cuda:0 and bias is on cpu"):
        matmill.matmul(torch.ones(2, 2).cuda(), torch.ones(2, 2).cuda(), bias=torch.ones(2))


@pytest.mark.parametrize("name", ["a", "b", "c", "bias", "out"])
def test_out_gives_no_gradient(name):
    arguments = {each: torch.ones(4, 4) for each in ("a", "b", "c", "bias")} | {
        "out": blank((4, 4), torch.float32, "cpu")
    }
    arguments[name].requires_grad_()
    with pytest.raises(NotImplementedError, match=f"^{name} needs a gradient, which a call with out does not give"):
        matmill.matmul(**arguments)
    assert arguments["out"].isnan().all()


def test_explain_takes_a_parameter_but_no_tensor_without_memory():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    assert matmill.explain(weight, weight).backend == "cpu"
    with pytest.raises(TypeError, match="a is a FakeTensor, which has no memory of its own"):
        matmill.explain(FakeTensorMode().from_tensor(weight), weight)


def test_a_slice_that_never_had_memory_is_refused():
    kept = []
    torch.func.functionalize(lambda x: kept.append(x[1:]))(torch.ones(5, 4))
    with pytest.raises(TypeError, match="a has no strided data to read"):
        matmill.matmul(kept[0], torch.ones(4, 4))
