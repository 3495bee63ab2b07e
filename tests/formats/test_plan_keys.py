"""The keys and the programs of stored plans. See native/runtime/stored_plan.h before changing what these expect."""

import struct

import pytest
from support.edge_cases import EDGES
from support.plans import as_if_on_gpu

from matmill import _native
from matmill._c_library.planner import words_of
from matmill._cli.shapes.record import Record, Stored
from matmill._plan.operands import OPERANDS
from matmill._plan.plan import Argument, Plan, Step
from matmill._plan.problem import Scale, problem_of
from matmill._plan.slots import ADDRESSES, K

ARRAYS = {
    "a": Stored.contiguous("int8", 3, 100, 256),
    "b": Stored.contiguous("int8", 3, 520, 256).transposed(),
    "bias": Stored.contiguous("float32", 520),
    "a_scale": Stored.contiguous("float32", 100, 2),
}
CALL = Record.of("matmul", ARRAYS, out_dtype="float16", activation="silu", batch_invariant=True, sm_limit=7).call()
KEY = slice(15 + 16 + 8, 15 + 16 + 8 + 112)  # after the first line, the hash and the key's length


def request_of(version, key, fallback=b""):
    rest, digest = b"".join(struct.pack("<Q", len(field)) + field for field in (key, fallback)), 0xCBF29CE484222325
    for byte in rest:
        digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return b"matmill plan %d\n%016x" % (version, digest) + rest


def name_of(request):
    return _native.plan_file(request, (90, 132, 232448), [], [])[0]


def test_the_names_of_plans_stay_in_each_version():
    aligned, unaligned = _native.requests(CALL)
    assert [aligned, unaligned] == [request_of(2, aligned[KEY]), request_of(2, unaligned[KEY], b"fallback")]
    old = request_of(1, aligned[KEY]), request_of(1, unaligned[KEY], b"fallback")
    assert list(map(name_of, old)) == ["bece7098f3f4c002.plan", "e2418063da3f7c7a.plan"]
    assert [_native.read_request(each)[1:] for each in (*old, aligned)] == [(False, 1), (True, 1), (False, 2)]


@pytest.mark.parametrize("edge", [edge for edge in EDGES[::5] if "u" not in edge.layouts and not edge.bias], ids=str)
def test_a_key_gives_back_its_signature(edge):
    a, b, keywords = edge.arguments("meta")
    keywords["beta"] = 0  # as the first request has it
    wanted = problem_of(_native.signature(as_if_on_gpu(a, b, **keywords))[0])
    found = problem_of(_native.read_request(_native.requests(as_if_on_gpu(a, b, **keywords))[0])[0])
    assert found == wanted


def test_what_version_1_cannot_describe_follows_its_bytes():
    key = _native.requests(CALL)[0][KEY]
    later = struct.pack("<3B7x2H", list(OPERANDS).index("b_scale"), 0, 3, 64, 1)  # float16 and strided
    request = request_of(2, key[:92] + bytes([1, 2, 0]) + key[95:] + later)  # version 1 has only that it is present
    assert problem_of(_native.read_request(request)[0]).b_scale == Scale(64, 1, "float16")
    assert request in _native.plan_file(request, (90, 132, 232448), [], [])[1]


def test_a_request_of_a_later_release_is_refused():
    key = _native.requests(CALL)[0][KEY]
    unknown_activation = key[:97] + b"\x70" + key[98:]
    for version, changed in [(3, key), (2, key[:-1]), (2, key + bytes([99] + [0] * 13)), (2, unknown_activation)]:
        with pytest.raises(ValueError, match="comes from a later release"):
            _native.read_request(request_of(version, changed))


def test_the_inputs_and_the_codes_of_a_program_stay():
    inputs = [word for number in range(48) for word in (6, number, 0)]
    ((slots,), _) = _native.Program([1, 1, 0, 48, *inputs, 0], []).evaluate(CALL, 77)
    assert slots[:8] + slots[9:13] == [1, 3, 100, 520, 256, 0x3F800000, 0, 77, 0, 25600, 256, 1]
    assert [slot >> 59 for slot in slots[8::5]] == [1, 2, 0, 3, 0, 4, 0, 0]
    assert _native.OPERATIONS[:7] == ("constant", "add", "multiply", "divide", "minimum", "reciprocal", "input")
    assert _native.ARGUMENTS[:4] == ("words32", "words64", "tensor_map", "table")


def test_version_1_drops_only_zeros_from_a_struct_that_has_outgrown_it():
    def words(*values):
        step = Step("", None, (1, 1, 1), 1, (Argument("words64", values),))
        return words_of(Plan("hopper", "", "", (step,)), [0], version=1)

    known = [ADDRESSES["b"].data, *[K] * 39]
    assert words(*known, 0, 0, 0)[-41:] == [40, 5, *[44] * 39]
    with pytest.raises(ValueError, match="write it again with `matmill c-library`"):
        words(*known, 0, K)
