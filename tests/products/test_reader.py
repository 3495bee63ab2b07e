"""The native reader takes ordinary arguments by itself, and asks Python about just the others."""

import sys

import pytest
import torch
from support.tensors import whole_numbers

import matmill
from matmill._call import arguments
from matmill._call.call import Call

pytestmark = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def parsed():
    """The names of the functions of _call/arguments.py that have run."""
    seen = []
    sys.setprofile(
        lambda frame, event, _: (
            event == "call" and frame.f_globals is vars(arguments) and seen.append(frame.f_code.co_name)
        )
    )
    yield seen
    sys.setprofile(None)


def test_ordinary_calls_are_not_parsed(place, parsed):
    x, weight = (whole_numbers((rows, 32), torch.float16, place) for rows in (8, 16))
    q, scale, bias = x.to(torch.int8), torch.tensor(2.0, device=place), x[0, :16].clone()
    offsets, out = torch.tensor([8], dtype=torch.int32, device=place), x.new_empty(8, 16)
    product, square = x.double() @ weight.double().mT, x.double() @ x.double().mT
    calls = [
        (lambda: matmill.matmul(x, weight.mT, c=bias, alpha=2, beta=-1.0, out=out), 2 * product - bias),
        (lambda: matmill.linear(x, torch.nn.Parameter(weight), bias, activation="relu"), (product + bias).relu()),
        (lambda: matmill.linear(q, q, x_scale=scale, out_dtype=torch.float32), 2 * square),
        (lambda: matmill.ragged_matmul(x, weight.mT[None], offsets), product),
    ]
    for options in ({}, {"batch_invariant": True}):
        for call, expected in calls:
            with torch.no_grad(), matmill.options(**options):
                call()
                parsed.clear()
                out.zero_()
                assert torch.equal(call().double(), expected) and not parsed


def test_what_dlpack_does_not_tell_is_not_lost(place, parsed):
    a = whole_numbers((8, 8), torch.float16, place)
    out, expected = torch.empty_like(a), (a.double() @ a.double()).half()
    for _ in range(2):
        version = out._version
        assert matmill.matmul(a, a, out=out) is out and out._version > version
    parsed.clear()
    assert torch.equal(matmill.matmul(a, torch._neg_view(a), out=out), -expected)
    assert torch.equal(matmill.matmul(a, a, out=a), expected) and parsed == ["view"]


@pytest.mark.parametrize("shapes", [((3,), (3,)), ((2, 1, 4, 3), (3, 1)), ((2, 0, 3), (3, 4)), ((2, 3), (3, 0))])
def test_a_result_is_like_one_of_torchs(place, shapes):
    a, b = (torch.ones(shape, dtype=torch.float16, device=place) for shape in shapes)
    for inference in (False, True):
        with torch.inference_mode(inference):
            result = matmill.matmul(a, b)
            like = a.new_empty(torch.matmul(a, b).shape)
            assert (result.shape, result.stride(), result.device) == (like.shape, like.stride(), like.device)
            assert result.is_inference() == inference and result.untyped_storage().resizable()


def test_a_call_is_built_as_its_named_tuple_would_be(place):
    keywords = {"".join(["bi", "as"]): place, "linear": True}  # a name that Python has not interned
    assert Call(1, 2, **keywords) == Call.__new__(Call, 1, 2, **keywords)
    assert type(Call()) is Call
    for fields, named in [((1,), {"a": 1}), ((), {"colour": 1}), ((0,) * 99, {})]:
        with pytest.raises(TypeError, match="a Call"):
            Call(*fields, **named)


@pytest.mark.parametrize("block", [(1, None), (None, 1), (1, 128), (128, 128), (None, None)], ids=str)
@pytest.mark.parametrize("shape", [(130,), (2, 130, 257)], ids=str)
def test_an_ordinary_quantization_is_not_parsed(place, shape, block, parsed):
    x = whole_numbers(shape, torch.float16, place)
    found = matmill.quantize(x, torch.int8, block)
    assert not parsed
    expected = matmill.quantize(x, torch.int8, list(block))
    assert parsed
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)
