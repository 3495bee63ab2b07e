"""With `batch_invariant`, a row has the same bits among any others, under every plan. `sm_limit` bounds each grid."""

from dataclasses import replace

import pytest
import torch
from support.edge_cases import BF16, E4M3, F16, F32, F64, I8, Edge
from support.plans import H100, as_if_on_gpu, check_every_plan, evaluator, every_plan, problem_of
from support.ragged_cases import RAGGED_EDGES, ragged_reference
from support.tensors import HALF, INTERPRETED, assert_right

import matmill
from matmill._planner import ranking

ROWS, N, K = 700, 264, 2100
SELECTIONS = [slice(5, 6), slice(3, 7), slice(9, 26), slice(1, 66), slice(130, 330)]
real_sums = pytest.mark.skipif(INTERPRETED, reason="the interpreter's sums are NumPy's, whose bits depend on the row")


def arguments(device, dtype, block, epilogue):
    """Keywords that have a row for each of a's come first."""
    a, weight = torch.randn(ROWS, K, device=device), torch.randn(N, K, device=device) / K**0.5
    by_row, shared = {}, {}
    if dtype.itemsize == 1:
        (a, by_row["a_scale"]), (weight, scale) = (
            matmill.quantize(a, dtype, block),
            matmill.quantize(weight, dtype, block),
        )
        shared |= {"b_scale": scale.mT, "out_dtype": F32}
    elif dtype.itemsize == 2:
        shared["out_dtype"] = F32  # where a last bit of the sums shows
    if epilogue:
        wide = F64 if dtype == F64 else F32
        shared |= {"alpha": 0.7, "bias": torch.randn(N, dtype=wide, device=device), "activation": "gelu_tanh"}
    if epilogue == "c":
        by_row["c"], shared["beta"] = torch.randn(ROWS, N, dtype=wide, device=device), 0.3
    return a.to(dtype), weight.to(dtype).mT, by_row, shared


@pytest.mark.parametrize(
    ("dtype", "block", "epilogue"),
    [
        (HALF, None, ""),
        (HALF, None, "bias"),
        (F16, None, "c"),
        (F32, None, "c"),
        (F64, None, "bias"),
        (I8, (1, None), "bias"),
        (I8, (1, 128), ""),
        (E4M3, (1, None), "c"),
        (E4M3, (1, 128), "bias"),
    ],
    ids=str,
)
@real_sums
def test_a_row_has_the_same_bits_among_any_others(device, dtype, block, epilogue):
    a, b, by_row, shared = arguments(device, dtype, block, epilogue)
    with matmill.options(batch_invariant=True):
        whole = matmill.matmul(a, b, **by_row, **shared)
        for rows in SELECTIONS:
            own = {name: x[rows] for name, x in by_row.items()}
            results = (
                every_plan(a[rows], b, **own, **shared)
                if a.is_cuda
                else [("", matmill.matmul(a[rows], b, **own, **shared))]
            )
            for name, result in results:
                assert torch.equal(result, whole[rows]), f"{name} with {rows}"
        by_columns = whole.new_empty(N, ROWS).mT
        assert torch.equal(matmill.matmul(a, b, **by_row, **shared, out=by_columns), whole)
        batched = {name: x[:8].view(2, 4, -1) for name, x in by_row.items()}
        assert torch.equal(
            matmill.matmul(a[:8].view(2, 4, K), b.expand(2, K, N), **batched, **shared).view(8, N), whole[:8]
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "block", "biased", "transposed"),
    [
        (HALF, None, True, False),
        (HALF, None, True, True),
        (I8, (1, None), False, False),
        (I8, (1, None), True, False),
    ],
)
def test_swapped_and_packed_tiles_give_the_same_bits(dtype, block, biased, transposed):
    a, b, by_row, shared = arguments("cuda", dtype, block, "bias")
    shared |= {"out_dtype": HALF, "bias": shared["bias"].to(HALF) if biased else None}  # as those tiles need
    if transposed:
        a, b = a[:696].mT.contiguous().mT, b.contiguous()
    names = []
    with matmill.options(batch_invariant=True):
        whole = matmill.matmul(a, b, **by_row, **shared)
        for rows in (slice(8, 32), slice(128, 328)):
            for name, result in every_plan(a[rows], b, **{k: x[rows] for k, x in by_row.items()}, **shared):
                names.append(str(name))
                assert torch.equal(result, whole[rows]), f"{name} with {rows}"
    assert any("pingpong-swap" in name for name in names) == (not (block and biased))  # both would overfill them
    assert any("packed" in name for name in names) == transposed


@pytest.mark.parametrize("dtype", [HALF, F32], ids=str)
@real_sums
def test_a_column_of_results_and_a_neighbour_that_is_not_finite(device, dtype):
    a, b = torch.randn(ROWS, K, device=device).to(dtype), torch.randn(K, N, device=device).to(dtype)
    a[1, 7] = torch.inf
    with matmill.options(batch_invariant=True):
        for other in (b, b[:, :1]):
            among = matmill.matmul(a, other, out_dtype=F32)
            assert torch.equal(matmill.matmul(a[2], other, out_dtype=F32), among[2])


@pytest.mark.parametrize(("dtype", "block"), [(HALF, None), (F32, None), (E4M3, (1, 128))], ids=str)
@real_sums
def test_a_ragged_row_has_the_same_bits_in_any_place(device, dtype, block):
    a, b, by_row, shared = arguments(device, dtype, block, "")
    experts = b.expand(3, K, N)
    shared["bias"] = torch.randn(N, device=device).expand(3, N)

    def ragged(rows, *ends):
        offsets, own = (
            torch.tensor(ends, dtype=torch.int32, device=device),
            {name: x[rows] for name, x in by_row.items()},
        )
        return matmill.ragged_matmul(a[rows], experts, offsets, **own, **shared)

    with matmill.options(batch_invariant=True):
        whole = ragged(slice(None), 7, 137, ROWS)
        assert torch.equal(ragged(slice(9, 10), 0, 1, 1), whole[9:10])
        assert torch.equal(ragged(slice(3, 70), 50, 50, 67), whole[3:70])


@pytest.mark.parametrize("dtype", [HALF, F32], ids=str)
@real_sums
def test_a_row_in_a_list_has_the_same_bits_too(device, dtype):
    a, b = torch.randn(40, 297, device=device).to(dtype)[:, :296], torch.randn(296, 24, device=device).to(dtype)
    with matmill.options(batch_invariant=True):
        many, one = matmill.grouped_matmul([a, a[8:9]], [b, b], out_dtype=F32)
    assert torch.equal(many[8:9], one)


LIMITED = [Edge(1, 700, 300), Edge(300, 520, 130, bias="row"), Edge(131, 145, 161, "N N N", F32, a_batch=(2,))]


@pytest.mark.parametrize("limit", [1, 7])
def test_results_under_a_limit(device, limit):
    with matmill.options(sm_limit=limit):
        for edge in LIMITED[: 1 if INTERPRETED else None]:
            a, b, keywords = edge.arguments(device)
            check_every_plan(a, b, **keywords)
        for edge in (RAGGED_EDGES[0], RAGGED_EDGES[5], RAGGED_EDGES[-9]):
            a, b, keywords = replace(edge, x=24, y=24).arguments(device)
            assert_right(matmill.ragged_matmul(a, b, **keywords), ragged_reference(a, b, **keywords))
        ones = [torch.ones(size, 32, dtype=HALF, device=device) for size in (300, 1, 40)]
        assert all((each == 32).all() for each in matmill.grouped_matmul(ones, [x.mT for x in ones]))


@pytest.mark.parametrize("limit", [1, 31, 120])
@pytest.mark.parametrize("edge", [*LIMITED, Edge(16, 4096, 4096), Edge(4096, 4096, 512), *RAGGED_EDGES[::9]], ids=str)
def test_no_product_has_more_blocks_than_the_limit(edge, limit):
    a, b, keywords = edge.arguments("meta")
    with matmill.options(sm_limit=limit):
        problem, call = problem_of(a, b, **keywords), as_if_on_gpu(a, b, **keywords)
    for build in ranking.ranked(problem, H100).values():
        plan = build()
        (step,) = (each for each in plan._steps if each.purpose.startswith(("multiply", "stream")))
        x, y, z = map(evaluator(plan, call), step.grid)
        assert 0 < x * y * z <= limit and x % step.cluster[0] == 0, plan


def test_invariant_plans_neither_split_nor_leave_the_tensor_cores():
    weight = torch.empty(4096, 8192, dtype=BF16, device="meta")
    for m in (1, 5, 64, 1000):
        with matmill.options(batch_invariant=True):
            names = list(ranking.ranked(problem_of(weight[:m], weight.mT), H100))
        assert names and all(name.startswith(("tile", "persistent")) and "split" not in name for name in names)


@pytest.mark.parametrize(("name", "value"), [("sm_limit", 0), ("sm_limit", True), ("batch_invariant", 1)])
def test_bad_values_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} is {value}, but must be"):
        matmill.set_options(**{name: value})
