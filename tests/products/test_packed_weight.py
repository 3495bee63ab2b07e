"""PackedWeight and pack: codes, values, indexing, copies, the quantizers' error, and what is refused."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from support import STORED_FILES
from support.operator_cases import DEVICES
from support.packed_cases import E2M1, GROUP_SIZES, NF4, Codes, random_codes, relative_rms
from support.packed_edges import FORMATS, guarded, weight_of
from support.tensors import laid_out
from torch.testing import assert_close

import matmill
from matmill import PackedWeight, pack
from matmill._call import decoding

F16, BF16, F32, F64, U8, E4M3 = (
    torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.float8_e4m3fn,
)  # fmt: skip
each_format = pytest.mark.parametrize("format", FORMATS)
on_each_device = pytest.mark.parametrize("where", DEVICES)
KINDS = [(format, False) for format in FORMATS] + [("int4", True)]
ERRORS = {"int4": 0.11, "int8": 0.009, "fp8": 0.03, "mxfp4": 0.125, "nvfp4": 0.105, "nf4": 0.1}  # of normal weights


def bits(tensors):
    return [x if x is None else (x.dtype, x.shape, x.flatten().contiguous().view(U8).tolist()) for x in tensors]


def described(weight):
    return weight.shape, weight.dtype, weight.device, weight.format, weight.group_size, weight.nbytes


def assert_same(weight, other):
    assert described(weight) == described(other) and torch.equal(weight.dequantize(F64), other.dequantize(F64))


@on_each_device
@each_format
def test_codes_come_back_bit_for_bit_and_share_no_memory(format, where):
    codes = random_codes((2, 5, 131), format, device=where)
    codes.codes, codes.scales = codes.codes.mT.contiguous().mT, codes.scales.mT.contiguous().mT
    given, weight = list(vars(codes).values())[:4], weight_of(codes)
    before = bits(given)
    for x in (*given, *weight.to_codes()):
        if x is not None:
            x.view(torch.int32 if x.itemsize == 4 else torch.int16 if x.itemsize == 2 else U8).zero_()
    assert bits(weight.to_codes()) == before


@on_each_device
@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_computes_in_float32_and_rounds_once(format, where, monkeypatch):
    monkeypatch.setattr(decoding, "_CPU_PIECE", 700)
    for shape, group_size in [((3, 7, 261), 0), ((9, 2, 64), GROUP_SIZES[format][-1]), ((1, 1), 0), ((0, 8), 0)]:
        codes = random_codes(shape, format, group_size, scale_dtype=F32, device=where)
        weight = guarded(codes, "Nu T")
        assert torch.equal(weight.dequantize(F64), codes.values())
        for dtype in (F32, BF16, F16) if len(shape) == 3 and not group_size else (F32,):
            values = weight.dequantize(dtype)
            assert values.is_contiguous() and torch.equal(values, codes.values().float().to(dtype))
    assert weight.dequantize().dtype == F32 and weight.mT.dequantize().shape == (8, 0)


@on_each_device
def test_the_ends_of_the_scales_of_mxfp4(where):
    scales = torch.tensor([[0], [1], [127], [254]], dtype=U8, device=where)
    weight = PackedWeight.from_codes(torch.full_like(scales, 2), scales, format="mxfp4", group_size=32)
    assert weight.dequantize().flatten().tolist() == [2.0**-127, 2.0**-126, 1, 2.0**127]


def test_attributes():
    weight = pack(torch.randn(3, 10, 256, dtype=F16))
    assert described(weight) == ((3, 10, 256), F16, torch.device("cpu"), "int4", 128, 30 * (128 + 2 * 3))
    assert (weight.mT.shape, weight.mT.mT.shape) == ((3, 256, 10), weight.shape) and not isinstance(
        weight, torch.Tensor
    )
    assert repr(weight.mT) == (
        "PackedWeight(shape=(3, 256, 10), format='int4', group_size=128, dtype=torch.float16, device='cpu', transposed)"
    )
    assert weight.to("cpu") is weight
    assert [weight_of(random_codes((2, 64), f, scale_dtype=F32)).dtype for f in ("nf4", "mxfp4")] == [F32, BF16]
    with pytest.raises(AttributeError):
        weight.format = "nf4"


def test_group_sizes_and_the_row():
    assert [pack(torch.ones(1, 300), format).group_size for format in FORMATS] == [128, 300, 300, 32, 16, 64]
    for format, k, given in [("int4", 300, 300), ("int4", 300, 10**6), ("int4", 100, None), ("mxfp4", 20, 32)]:
        weight = pack(torch.randn(2, k), format, group_size=given)
        *parts, _ = weight.to_codes()
        assert weight.group_size == k and parts[1].shape == (2, 1)
        assert torch.equal(
            PackedWeight.from_codes(*parts, format=format, group_size=k).dequantize(), weight.dequantize()
        )
    assert pack(torch.ones(1, 300), group_size=np.int64(64)).group_size == 64


@each_format
def test_on_the_meta_device(format):
    wide = torch.randn(2, 5, 131)
    moved = pack(wide, format).to("meta")
    *parts, global_scale = moved.to_codes()
    rebuilt = PackedWeight.from_codes(*parts, format=format, group_size=moved.group_size, global_scale=global_scale)
    assert described(pack(wide.to("meta"), format)) == described(moved) == described(copy.deepcopy(moved))
    assert rebuilt.nbytes == moved.nbytes and moved[1, ::2].dequantize().shape == (3, 131)


INDICES = [
    1, -1, np.int64(2), torch.tensor(1), slice(1, None), [2, 0], torch.tensor([True, False, True]), ...,
    np.s_[..., 1:6:2, :], np.s_[2, 3:], np.s_[:, torch.tensor([4, 4, 0])], np.s_[0, [1, 2], 0:33], np.s_[:, 3:3],
]  # fmt: skip


@pytest.mark.parametrize("global_shape", [None, (), (1,), (1, 1), (7, 1), (3, 1, 1), (3, 7, 1)], ids=str)
def test_indexing_is_that_of_the_values(global_shape):
    codes = random_codes((3, 7, 33), "int4" if global_shape is None else "nvfp4")
    codes.global_scale = None if global_shape is None else torch.rand(global_shape) + 1
    weight, values = weight_of(codes), codes.values()
    for index in INDICES:
        assert torch.equal(weight[index].dequantize(F64), values[index]), index
    assert torch.equal(weight.mT[1][:, 2:].dequantize(F64), values.mT[1][:, 2:])
    assert [each.shape for each in weight] == [(7, 33)] * 3
    assert weight[1, ::2]._tensors[0].untyped_storage() is weight._tensors[0].untyped_storage()


@pytest.mark.parametrize(
    "index", [np.s_[..., :8], np.s_[..., 0], np.s_[0, 0], np.s_[None], np.s_[[0], [1]], np.s_[:, :, :, :], 3], ids=str
)
def test_an_index_that_would_cut_k_or_drop_the_rows(index):
    with pytest.raises(IndexError, match=r"keeps all of K|too many|out of bounds"):
        pack(torch.ones(3, 4, 16))[index]


def test_one_matrix_is_not_an_empty_sequence():
    with pytest.raises(TypeError, match="no experts to iterate over"):
        list(pack(torch.ones(4, 16)))


def through_torch_save(x, **keywords):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **keywords)


@each_format
@pytest.mark.parametrize("way", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save])
def test_copies_and_pickles(way, format):
    whole = pack(torch.randn(50, 6, 131, dtype=F16), format)
    for weight in (whole, whole[1, ::2].mT):
        assert_same(again := way(weight), weight)
        assert again._tensors[0].untyped_storage().data_ptr() != whole._tensors[0].untyped_storage().data_ptr()
    assert len(pickle.dumps(whole[1])) < len(pickle.dumps(whole)) / 4
    assert through_torch_save(whole, map_location="meta").device.type == "meta"


def test_stored_weights_still_load():
    """The file has a list of pairs: a weight, and its values."""
    stored = torch.load(STORED_FILES / "packed-weights-v1.pt", weights_only=True)
    assert {weight.format for weight, _ in stored} == set(FORMATS)
    for weight, values in stored:
        assert torch.equal(weight.dequantize(), values)
    assert b"matmill\nPackedWeight" in pickle.dumps(stored[0][0], protocol=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "stored in version 2, but this matmill reads only version 1"),
        ({"in_features": 200}, "200 codes of 'int4' take 100 bytes"),
        ({"group_size": 64}, r"scales has shape \(4, 2\)"),
    ],
)
def test_a_later_or_damaged_pickle_is_refused(change, message, monkeypatch):
    weight = pack(torch.ones(4, 256))
    state = weight.__getstate__() | change
    monkeypatch.setattr(PackedWeight, "__getstate__", lambda _: state)
    with pytest.raises(ValueError, match=message):
        pickle.loads(pickle.dumps(weight))


def values_of(weight):
    return Codes(*weight.to_codes(), weight.format, weight.group_size).values()


@on_each_device
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize(("format", "symmetric"), KINDS)
def test_pack_is_close_and_the_same_for_any_layout_and_any_pieces(format, symmetric, dtype, where, monkeypatch):
    wide = (torch.randn(2, 24, 389, device=where) * 0.02).to(dtype).requires_grad_()
    weight = pack(wide, format, symmetric=symmetric)
    _, scales, zeros, global_scale = parts = weight.to_codes()
    assert relative_rms(values_of(weight), wide.detach().double()) < ERRORS[format]
    assert weight.dtype == dtype and scales.dtype == {"mxfp4": U8, "nvfp4": E4M3}.get(format, dtype)
    assert (zeros is not None, global_scale is not None) == (format == "int4" and not symmetric, format == "nvfp4")
    assert not scales.requires_grad
    assert bits(pack(wide.mT.contiguous().mT, format, symmetric=symmetric).to_codes()) == bits(parts)
    monkeypatch.setattr(decoding, "_CPU_PIECE", 4000)
    if where == "cpu":  # the order of a GPU's sums may follow the number of rows
        assert_same(pack(wide[1], format, symmetric=symmetric), weight[1])


@on_each_device
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_the_search_of_int4_beats_rounding_between_the_extremes(dtype, where):
    wide = torch.randn(2048, 128, device=where).to(dtype)
    low, high = wide.double().aminmax(dim=1, keepdim=True)
    step = (high - low) / 15
    zero = (-low / step).round()
    plain = (((wide / step).round() + zero).clamp(0, 15) - zero) * step
    weight = pack(wide)
    assert (values_of(weight) - wide).square().sum() < 0.92 * (plain - wide).square().sum()
    assert weight.nbytes * 8 / wide.numel() <= 4.4


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_search_of_int4_does_not_clip_outliers(symmetric):
    wide = torch.randn(2048, 128).clamp(-3, 3)
    wide[:, 7] = 5
    assert pack(wide, symmetric=symmetric).dequantize()[:, 7].mean() > 4.8


@pytest.mark.parametrize("format", FORMATS)
def test_each_code_is_the_nearest_for_the_scale_as_it_is_stored(format):
    wide = torch.randn(4, 150, dtype=BF16)
    weight = pack(wide, format)
    codes, *others = weight.to_codes()
    choices = [code for code in range(256 if format in ("int8", "fp8") else 16) if format != "fp8" or code % 128 < 127]
    choices = choices[format == "int8" :]  # -128 is left out, as it has no opposite
    errors = [Codes(torch.full_like(codes, c), *others, format, weight.group_size).values() - wide for c in choices]
    assert_close((values_of(weight) - wide).abs(), torch.stack(errors).abs().amin(0), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("format", "table", "scale"), [("mxfp4", E2M1, 0.25), ("nvfp4", E2M1, 3), ("nf4", NF4, 5)])
def test_a_weight_that_the_format_holds_is_kept(format, table, scale):
    wide = torch.tensor([table * 4]) * scale
    assert_close(pack(wide, format).dequantize(), wide, rtol=1e-6, atol=0)


def test_the_scales_of_fp4_are_those_of_compressed_tensors():
    peaks = torch.tensor([[1.0], [1.74], [1.75], [-12.0]])
    assert pack(peaks, "mxfp4").to_codes()[1].flatten().tolist() == [125, 125, 126, 128]
    _, scales, _, global_scale = pack(peaks, "nvfp4").to_codes()
    assert global_scale.item() == 448 * 6 / 12 and scales.float().flatten().tolist() == [36, 64, 64, 448]
    ties = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6]])
    assert pack(ties, "mxfp4").dequantize().tolist() == [[0, 1, 1, 2, 2, 4, 4, -6]]


@on_each_device
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize(("format", "symmetric"), KINDS)
def test_pack_with_awkward_values(format, symmetric, dtype, where):
    """Each expert is one case. K leaves a last group of one element."""
    info, spread = torch.finfo(dtype), torch.linspace(-1, 1, 129, device=where, dtype=F64).expand(2, -1)
    tiny = 2e-6 if dtype == F16 else 1e-34
    cases = {
        "zeros": spread * 0, "constant": spread * 0 + 0.3, "negative constant": spread * 0 - 77,
        "positive": spread + 2, "negative": spread - 2, "tiny": spread * tiny, "huge": spread * info.max,
        "huge and positive": spread.abs() * info.max, "the largest": spread * 0 - info.max,
        "least": spread.sign() * info.tiny * info.eps,
    }  # fmt: skip
    wide = torch.stack(list(cases.values())).to(dtype)
    weight = pack(wide, format, symmetric=symmetric)
    assert weight.to_codes()[1].float().isfinite().all() and weight.dequantize(dtype).isfinite().all()
    assert not values_of(weight)[0].any()
    for name, values, expected in zip(list(cases)[:-1], values_of(weight), wide.double(), strict=False):
        assert relative_rms(values, expected) <= (0.26 if format == "mxfp4" else 0.13), name


@each_format
def test_pack_of_nothing_and_in_any_mode(format):
    for shape in [(0, 64), (4, 0), (0, 4, 64)]:
        assert pack(torch.empty(shape), format).dequantize().shape == shape
    wide, x = torch.randn(4, 64), torch.randn(2, 64, requires_grad=True)
    with torch.inference_mode(), torch.autocast("cpu", BF16), torch.device("meta"):
        weight = pack(wide.clone(), format)
        *parts, global_scale = weight.to_codes()
        rebuilt = PackedWeight.from_codes(*parts, format=format, group_size=None, global_scale=global_scale)
    assert_same(weight, pack(wide, format))
    (matmill.linear(x, weight) - matmill.linear(x, rebuilt)).sum().backward()
    assert not x.grad.any()


@each_format
def test_pack_reads_any_view(format):
    wide = laid_out((6, 131), "Nu", F32, "cpu", torch.nan).normal_()
    row = wide[0].as_strided((1, 131), (2**40 + 1, 1))
    for view in (wide, wide[::2, 1:], wide[:, ::2], wide[0].expand(3, -1), row, torch._neg_view(wide)):
        assert_same(pack(view, format), pack(torch.tensor(view.tolist()), format))


def from_codes(format="int4", **changes):
    return PackedWeight.from_codes(**vars(random_codes((4, 256), format)) | changes)


X, W, EXPERTS = torch.ones(2, 256), from_codes(), pack(torch.ones(2, 4, 256))
ENDS = torch.tensor([1, 2], dtype=torch.int32)
BAD_WEIGHTS = [
    (ValueError, "format is 'int3', but must be 'int4', 'int8', .* or 'nf4'", lambda: pack(X, "int3")),
    (TypeError, "format is torch.int8", lambda: pack(X, torch.int8)),
    (ValueError, r"group_size is 48, .* 128, 64, 32 or the row \(256 or more\)", lambda: pack(X, group_size=48)),
    (ValueError, "group_size is 256, but the format 'nf4' takes 64 or 128", lambda: pack(X, "nf4", group_size=256)),
    (ValueError, "group_size is -1", lambda: pack(X, group_size=-1)),
    (ValueError, "group_size is 0", lambda: from_codes(group_size=0)),
    (TypeError, "group_size is 128.0", lambda: pack(X, group_size=128.0)),
    (TypeError, "symmetric is 'no'", lambda: pack(X, symmetric="no")),
    (ValueError, "weight holds NaN or infinity", lambda: pack(X.index_fill(1, ENDS.long(), torch.nan))),
    (ValueError, "weight holds NaN or infinity", lambda: pack(X.index_fill(1, ENDS.long(), -torch.inf), "fp8")),
    (ValueError, r"weight has shape \(256,\), but must be \(N, K\)", lambda: pack(X[0])),
    (TypeError, "weight has dtype torch.float64, but must be float16, bfloat16 or float32", lambda: pack(X.double())),
    (TypeError, "weight is a NumPy array.*as_tensor", lambda: pack(X.numpy())),
    (TypeError, "weight is a packed weight", lambda: pack(W)),
    (TypeError, "weight has no strided data", lambda: pack(X.to_sparse())),
    (TypeError, "codes has dtype torch.int64, but must be uint8", lambda: from_codes(codes=X.long())),
    (ValueError, "codes holds 16, .* takes 0 to 15", lambda: from_codes(codes=torch.full((4, 256), 16, dtype=U8))),
    (ValueError, "zeros holds 16", lambda: from_codes(zeros=torch.full((4, 2), 16, dtype=U8))),
    (ValueError, r"scales has shape \(2, 4\), but .* needs \(4, 2\)", lambda: from_codes(scales=torch.ones(2, 4))),
    (ValueError, r"zeros has shape \(4, 1\)", lambda: from_codes(zeros=torch.ones(4, 1, dtype=U8))),
    (TypeError, "scales is a NoneType", lambda: from_codes(scales=None)),
    (TypeError, "scales has dtype torch.float64", lambda: from_codes(scales=torch.ones(4, 2, dtype=F64))),
    (TypeError, "scales has dtype torch.float32, but must be uint8", lambda: from_codes("mxfp4", scales=X)),
    (TypeError, "scales .* must be float8_e4m3fn", lambda: from_codes("nvfp4", scales=X)),
    (TypeError, "zeros has dtype torch.float32", lambda: from_codes(zeros=torch.ones(4, 2))),
    (ValueError, "zeros is given, but the format 'nf4' has none", lambda: from_codes("nf4", zeros=X)),
    (ValueError, "global_scale is given", lambda: from_codes(global_scale=torch.ones(()))),
    (TypeError, "global_scale is a float", lambda: from_codes("nvfp4", global_scale=2.0)),
    (ValueError, r"must broadcast to \(4, 1\)", lambda: from_codes("nvfp4", global_scale=torch.ones(4))),
    (ValueError, "codes is on cpu and scales is on meta", lambda: from_codes(scales=X.to("meta"))),
    (TypeError, "dtype is torch.int8", lambda: W.dequantize(torch.int8)),
    (TypeError, r"device is torch.float16, .* use dequantize\(dtype\)", lambda: W.to(F16)),
    (ValueError, r"use its mT.to_codes\(\)", lambda: W.mT.to_codes()),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD_WEIGHTS, ids=[each[1][:40] for each in BAD_WEIGHTS])
def test_a_bad_weight_is_told_what_would_do(error, message, call):
    with pytest.raises(error, match=message):
        call()


BAD_PRODUCTS = [
    (ValueError, "weight is a packed weight that is transposed.*pass weight.mT", lambda x: matmill.linear(x, W.mT)),
    (ValueError, "b is a packed weight that is not transposed.*pass b.mT", lambda x: matmill.matmul(x, W)),
    (ValueError, "b is a packed weight that is not transposed", lambda x: matmill.ragged_matmul(x, EXPERTS, ENDS)),
    (ValueError, "b is a packed weight that is not transposed", lambda x: matmill.explain(x, W)),
    (TypeError, "a is a packed weight, which is only ever the right", lambda x: matmill.matmul(W, x.mT)),
    (TypeError, "x is a packed weight", lambda x: matmill.linear(W, W)),
    (TypeError, "a is a packed weight", lambda x: matmill.ragged_matmul(EXPERTS, x.mT, ENDS)),
    (TypeError, "bias is a packed weight", lambda x: matmill.linear(x, W, W)),
    (TypeError, r"b\[0\] is a packed weight", lambda x: matmill.grouped_matmul([x], [W.mT])),
    (TypeError, r"a\[0\] is a packed weight", lambda x: matmill.grouped_matmul([W], [x.mT])),
    (TypeError, "x is a packed weight", lambda x: matmill.quantize(W, torch.int8)),
    (TypeError, "x is a NumPy array, but a packed weight takes tensors", lambda x: matmill.linear(X.numpy(), W)),
    (TypeError, "x has dtype float64, but a packed weight takes float16", lambda x: matmill.linear(x.double(), W)),
    (TypeError, "x has dtype int8", lambda x: matmill.linear(x.to(torch.int8), W)),
    (TypeError, "x_scale is given, but weight is a packed", lambda x: matmill.linear(x, W, x_scale=x[0, 0])),
    (TypeError, "b_scale is given, but b is a packed", lambda x: matmill.matmul(x, W.mT, b_scale=x[0, 0])),
    (ValueError, r"x has shape \(2, 255\) and weight has shape \(4, 256\)", lambda x: matmill.linear(x[:, 1:], W)),
    (ValueError, r"a has shape \(2, 255\) and b has shape \(256, 4\)", lambda x: matmill.matmul(x[:, 1:], W.mT)),
    (ValueError, r"must be \(T, K\) and \(G, K, N\)", lambda x: matmill.ragged_matmul(x, W.mT, ENDS.to(x.device))),
    (ValueError, "activation is 'tanh'", lambda x: matmill.linear(x, W, activation="tanh")),
    (ValueError, "x is on cpu and weight is on meta; move", lambda x: matmill.linear(x, W.to("meta"))),
    (ValueError, "x is on meta and weight is on cpu; move", lambda x: matmill.linear(x.to("meta"), W)),
]


@pytest.mark.parametrize("way", ["direct", "autograd", "operator"])
@pytest.mark.parametrize(("error", "message", "call"), BAD_PRODUCTS, ids=[each[1][:40] for each in BAD_PRODUCTS])
def test_a_bad_product_is_told_what_would_do(error, message, call, way):
    class Subclass(torch.Tensor):
        pass

    with pytest.raises(error, match=message):
        call({"direct": X, "autograd": X.clone().requires_grad_(), "operator": X.as_subclass(Subclass)}[way])
