"""What breaks matrix libraries, tried on `gated_linear`, `experts` and `linear_cross_entropy` on every back end."""

import concurrent.futures
import contextlib

import pytest
import torch
from support import loss_cases
from support.fused_cases import (
    assert_near,
    assert_same_bits,
    experts_case,
    gated_case,
    in_float64,
    is_float,
    not_interpreted,
    packed,
    random,
    results_of,
    torch_experts,
    torch_gated,
    weight,
)
from support.tensors import HALF, whole_numbers

import matmill

pytestmark = not_interpreted

F16, F32 = torch.float16, torch.float32
each_layer = pytest.mark.parametrize("layer", ["gated", "few tokens", "many tokens", "loss"])
on_the_gpu = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "triton")], indirect=True
)


def case_of(layer, device, dtype=HALF, h=64):
    """Without gradients, the experts take few tokens by a path of their own."""
    if layer == "gated":
        return gated_case((5,), h, 40, dtype, device)
    if layer == "loss":
        case = {"x": random((5, h), dtype, device), "weight": weight((40, h), dtype, device)}
        return case | {"target": torch.randint(40, (5,), device=device), "bias": random((40,), dtype, device)}
    return experts_case(5 if layer == "few tokens" else 40, h=h, dtype=dtype, device=device)


def fused(**case):
    if "target" in case:
        return matmill.linear_cross_entropy(**case, reduction="none")
    return (matmill.experts if "expert_ids" in case else matmill.gated_linear)(**case)


def unfused(**case):
    if "target" in case:
        return loss_cases.unfused(**case, reduction="none")
    return (torch_experts if "expert_ids" in case else torch_gated)(**case)


def both_ways(case):
    """The results with gradients, and those without."""
    return results_of(fused, case), results_of(fused, case, [])


def check(case, slack=1):
    expected = results_of(unfused, in_float64(case))
    for found in both_ways(case):
        assert_near(found, expected, case["x"].dtype, slack)


def first_weight(case):
    return "weight" if "target" in case else "gate"


def moved(x, strides, offset=0):
    """Only the pages that are touched get memory, on the CPU."""
    size = offset + 1 + sum((length - 1) * stride for length, stride in zip(x.shape, strides, strict=True))
    return x.new_empty(size).as_strided(x.shape, strides, offset).copy_(x)


@each_layer
def test_rows_and_experts_past_2_to_the_31(layer, device):
    """The last two begin there, so the stride of three experts is itself that long."""
    case = case_of(layer, device)
    for name in {"x", "gate", "up", "down", "weight"} & set(case):
        x = case[name].contiguous()
        stride = 2**31 // (len(x) - 2) // 64 * 64 + 64
        check(case | {name: moved(x, (stride, *x.stride()[1:]))})


@pytest.mark.parametrize("layer", ["gated", "many tokens", "loss"])
def test_more_than_65535_tokens(layer, device):
    """Five rows repeat, so a long sum's rounding errors do not cancel. Losing the tokens past 65,535 would be 0.7%."""
    case, rows = case_of(layer, device, F32, h=8), torch.randint(5, (66000,), device=device)
    names = {"x", "target", "expert_ids", "expert_weights"} & set(case)
    check(case | {name: case[name][rows] for name in names}, slack=128)


@each_layer
def test_the_same_shapes_from_a_pointer_that_is_off_by_one(layer, device):
    case = {name: x.contiguous() for name, x in case_of(layer, device).items()}
    check(case)
    for name, x in case.items():
        check(case | {name: moved(x, x.stride(), 1)})


@pytest.mark.parametrize("stride", [0, 3, 2**40 + 1])
@pytest.mark.parametrize("layer", ["gated", "few tokens", "loss"])
def test_an_axis_of_length_1_may_have_any_stride(layer, stride, device):
    case = case_of(layer, device)
    for name in {"x", "target", "expert_ids", "expert_weights"} & set(case):
        x = case[name][:1].contiguous()
        case[name] = x.as_strided(x.shape, (stride, *x.stride()[1:]))
    check(case)


@pytest.mark.parametrize("layer", ["gated", "few tokens", "loss"])
def test_long_sums_keep_float32_accuracy_and_may_pass_float16_on_the_way(layer, device):
    """The second half of each sum takes back all of the first but for one term."""
    case = case_of(layer, device, F16, h=65536)
    for name in {"x", "gate", "up", "weight"} & set(case):
        half = whole_numbers((*case[name].shape[:-1], 32768), F16, device).abs()
        case[name] = torch.cat([half, -half if name == "x" else half], -1)
    case["x"][:, 0] += 1
    assert_near(results_of(fused, case, []), results_of(unfused, in_float64(case), []), F16)


@each_layer
def test_float32_is_not_rounded_to_tf32(layer, device):
    with matmill.options(allow_tf32=False):
        check(case_of(layer, device, F32, h=256), slack=2)


@each_layer
def test_infinity_stays_with_its_token(layer, device):
    case = case_of(layer, device)
    clean = fused(**case)
    case["x"][0, 3] = torch.inf
    found = fused(**case)
    assert not found[0].isfinite().all()
    assert_same_bits(found[1:], clean[1:])


@pytest.mark.parametrize("tokens", [5, 40])
@pytest.mark.parametrize("used", [(1, 4), (0, 5), (2, 3)], ids=str)
def test_experts_without_tokens_first_last_and_in_a_row(used, tokens, device):
    case = experts_case(tokens, e=6, dtype=HALF, device=device)
    case["expert_ids"] = torch.tensor(used, device=device).repeat(tokens, 1)
    check(case)
    found, unused = results_of(fused, case), [e for e in range(6) if e not in used]
    assert not any(found[name][unused].any() for name in ("gate", "up", "down", "gate_bias", "up_bias", "down_bias"))


@pytest.mark.parametrize("tokens", [5, 40])
def test_nan_in_one_expert_stays_with_its_tokens(tokens, device):
    case = experts_case(tokens, 1, dtype=HALF, device=device)
    case["expert_ids"] = torch.arange(tokens, device=device)[:, None] % 3
    case["gate"][1, 2, 3] = torch.nan
    found, plain = both_ways(case)
    for rows in (found["y"], found["x"], plain["y"]):
        assert torch.equal(rows.isnan().any(1), case["expert_ids"][:, 0] == 1)
    assert not any(found[name][::2].isnan().any() for name in ("gate", "up", "down"))


@each_layer
def test_few_free_multiprocessors(layer, device):
    with matmill.options(sm_limit=1):
        check(case_of(layer, device))


@each_layer
def test_several_threads_at_once(layer, backend, device):
    def work(case):
        with matmill.options(backend=backend):
            return [both_ways(case) for _ in range(3)]

    cases = [case_of(layer, device) for _ in range(6)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        found = list(pool.map(work, cases))
    assert_same_bits(found, [work(case) for case in cases])


@each_layer
def test_nothing_is_written_to_an_argument(layer, device):
    case = case_of(layer, device)
    memory = [x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()) for x in case.values()]
    before = [each.clone() for each in memory]
    both_ways(case)
    assert_same_bits(memory, before)


@each_layer
def test_writing_out_to_a_saved_tensor_is_noticed(layer, device):
    """The gradients either stay as they were, or are refused."""
    case = case_of(layer, device, F32)
    expected = results_of(lambda **given: fused(**given).sum(), case)
    for name in ("x", first_weight(case)):
        own = {key: x.clone().requires_grad_(is_float(x)) for key, x in case.items()}
        total, target = fused(**own).sum(), own[name].detach()
        matmill.matmul(target.clone(), torch.zeros(64, 64, device=device), out=target)
        try:
            total.backward(torch.tensor(-1.25, device=device))
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            assert_near({key: x.grad for key, x in own.items() if is_float(x)}, in_float64(expected), F32)


def check_after_writing(case, target, sources):
    """The writer is a product of ours, which on Hopper lets the next kernel start early. In a graph the two overlap."""
    eye, found = torch.eye(target.shape[-1], device=target.device).to(target.dtype), []
    graph = torch.cuda.CUDAGraph() if target.is_cuda else None
    with torch.cuda.graph(graph) if target.is_cuda else contextlib.nullcontext():
        for source in sources:
            with matmill.options(backend="hopper" if target.is_cuda else "cpu"):
                matmill.matmul(source, eye, out=target)
            found.append(fused(**case))
    if target.is_cuda:
        graph.replay()
    for source, result in zip(sources, found, strict=True):
        target.copy_(source)
        assert_same_bits(result, fused(**case))


@pytest.mark.parametrize("written", ["x", "weight"])
@each_layer
def test_a_tensor_that_the_last_product_has_just_written(layer, written, device):
    case, *others = (case_of(layer, device, h=512) for _ in range(4))
    name = "x" if written == "x" else first_weight(case)
    check_after_writing(case, case[name], [each[name] for each in others])


@each_layer
def test_packed_scales_that_the_last_product_has_just_written(layer, device):
    case = case_of(layer, device, h=512)
    names = [name for name in ("gate", "up", "weight") if name in case]
    case |= {name: packed(case[name].shape, "int4", device, seed) for seed, name in enumerate(names)}
    scales = case[names[0]]._tensors[1]
    check_after_writing(case, scales, [scales * factor for factor in (0.5, -1, 2)])


@on_the_gpu
@each_layer
def test_two_streams_and_two_graphs_share_no_scratch(layer, backend):
    """The sum is long and the result small, so that it is split."""
    cases, graphs = [case_of(layer, "cuda", h=8192) for _ in range(2)], [torch.cuda.CUDAGraph() for _ in range(2)]
    new, captured, eager = [random(case["x"].shape, HALF, "cuda") for case in cases], [], []
    expected = [both_ways(case | {"x": x}) for case, x in zip(cases, new, strict=True)]
    for case, graph in zip(cases, graphs, strict=True):
        with torch.cuda.graph(graph):
            captured.append(both_ways(case))
    torch.cuda.synchronize()
    for case, x, graph in zip(cases, new, graphs, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            case["x"].copy_(x)
            graph.replay()
            eager.append(both_ways(case))
    torch.cuda.synchronize()
    assert_same_bits(captured + eager, expected * 2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@on_the_gpu
@each_layer
def test_a_device_that_is_not_the_current_one(layer, backend):
    check(case_of(layer, "cuda:1"))
    assert torch.cuda.current_device() == 0
