"""A profiler sees each product once, by the name of its operator, however the call gets to the runtime."""

import contextlib

import pytest
import torch

import matmill

A, B, ENDS = torch.ones(2, 3), torch.ones(3, 5), torch.tensor([2], dtype=torch.int32)
CALLS = {
    "matmul": lambda a: matmill.matmul(a, B),
    "grouped_matmul": lambda a: matmill.grouped_matmul([a], [B])[0],
    "ragged_matmul": lambda a: matmill.ragged_matmul(a, B[None], ENDS),
    "quantize": lambda a: matmill.quantize(a, torch.int8)[0],
}


def events_of(function):
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    return [event for event in profile.events() if event.name.startswith("matmill::")]


@pytest.mark.parametrize("way", ["eager", "autocast", "compiled"])
@pytest.mark.parametrize("name", CALLS)
def test_a_product_has_one_event_with_its_shapes(name, way):
    torch.compiler.reset()
    function = torch.compile(CALLS[name], fullgraph=True, backend="aot_eager") if way == "compiled" else CALLS[name]
    with torch.autocast("cpu") if way == "autocast" else contextlib.nullcontext():
        function(A)
        (event,) = events_of(lambda: function(A))
    assert event.name == f"matmill::{name}"
    assert (way, name) == ("compiled", "grouped_matmul") or event.input_shapes[0] == [2, 3]


def test_a_backward_pass_and_a_call_with_out_have_theirs():
    layer, out = matmill.nn.Linear(3, 5), torch.empty(2, 5)
    events = events_of(lambda: layer(A).sum().backward())
    assert [event.input_shapes for event in events] == [[[2, 3], [5, 3], [5]], [[5, 2], [2, 3]]]
    (event,) = events_of(lambda: matmill.matmul(A, B, out=out))
    assert not event.cpu_children and (out == 3).all()
