import pytest
import torch
from support.tensors import assert_right, reference, whole_numbers

from matmill.compat.tileops import GemmOp


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(70, 40, 96), (1, 40, 96), (70, 1, 96), (1, 1, 8)])
def test_every_transposition(m, n, k, trans_a, trans_b, device):
    a = whole_numbers((k, m) if trans_a else (m, k), torch.float16, device)
    b = whole_numbers((n, k) if trans_b else (k, n), torch.float16, device)
    op = GemmOp(m, n, k, trans_a=trans_a, trans_b=trans_b)
    assert_right(op(a, b), reference(a.mT if trans_a else a, b.mT if trans_b else b))
    assert torch.equal(op.forward(a, b), op(a, b))
    assert op(a, b).dtype == torch.float16


def test_attributes():
    op = GemmOp(2, 3, 4, trans_b=True, dtype=torch.bfloat16)
    assert (op.M, op.N, op.K, op.trans_a, op.trans_b, op.dtype) == (2, 3, 4, False, True, torch.bfloat16)
    assert (op.gemv_mode, op.use_gemv_kernel, set(op.kernel_map)) == ("", False, {"gemm_kernel", "gemv_kernel"})
    assert set(op.kernel.config) == {"backend", "plan"}
    assert GemmOp(1, 8, 8, trans_b=True).gemv_mode == "lhs_row"
    assert GemmOp(8, 1, 8).gemv_mode == "rhs_col"
    assert GemmOp(1, 8, 8).gemv_mode == GemmOp(8, 1, 8, trans_a=True).gemv_mode == ""


def test_tuning(own_cache):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    op = GemmOp(512, 1, 256, dtype=torch.bfloat16, tune=True)
    op.autotune()
    a, b = whole_numbers((512, 256), torch.bfloat16, device), whole_numbers((256, 1), torch.bfloat16, device)
    assert_right(op(a, b), reference(a, b))
    assert bool(list(own_cache.glob("tuning/*.json"))) == (device == "cuda")


def test_tuning_takes_any_type_and_leaves_the_random_numbers_alone(own_cache):
    state = torch.get_rng_state()
    assert GemmOp(1, 8, 8, trans_b=True, dtype=torch.int8, tune=True).kernel.config["plan"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_replacement_kernel_class_is_used():
    class Sevens:
        def __init__(self, m, n, k, dtype, trans_a, trans_b, tune):
            self.result = torch.full((m, n), 7, dtype=dtype)

        def __call__(self, a, b):
            return self.result

    a = torch.ones(2, 2, dtype=torch.float16)
    assert (GemmOp(2, 2, 2, kernel_map={"gemm_kernel": Sevens})(a, a) == 7).all()


def test_operands_that_the_operator_was_not_made_for():
    op, a = GemmOp(2, 3, 4), torch.ones(2, 4, dtype=torch.float16)
    with pytest.raises(ValueError, match=r"b has shape \(2, 4\), but this GemmOp was made for \(4, 3\)"):
        op(a, a)
    with pytest.raises(TypeError, match=r"a has dtype torch\.float32"):
        op(a.float(), a)
