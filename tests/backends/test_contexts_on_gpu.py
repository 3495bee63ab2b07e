"""A product runs in its caller's CUDA context, so it is in order with the caller's other work on the null stream."""

import pytest
from support.processes import output_of, start_python

pytestmark = pytest.mark.gpu

# In a new process, which a context would outlive.
SCRIPT = """
    import ctypes, sys, torch, matmill

    def check():
        for m, n, k in [(2048, 2048, 2048), (1, 1024, 1024), (16, 1024, 8192), (8, 16, 32768), (300, 333, 256)]:
            for backend in (None, "triton"):
                x, ones = (torch.zeros(rows, k, dtype=torch.bfloat16, device="cuda") + 1 for rows in (m, n))
                ends = torch.tensor([m], dtype=torch.int32, device="cuda")
                calls = [lambda: matmill.linear(x, ones)]
                if m == 2048:
                    calls.append(lambda: matmill.ragged_matmul(x, ones.mT[None], ends))
                    calls.append(lambda: matmill.grouped_matmul([x], [ones.mT])[0])
                    calls.append(lambda: (matmill.quantize(x, torch.int8)[1] * 127 * k).round())
                for call in calls:
                    with matmill.options(backend=backend):
                        call()
                        x.zero_()
                        torch.cuda._sleep(20_000_000)
                        x.fill_(1)
                        assert (call() == k).all(), (m, n, k, backend)

    if sys.argv[1] == "own":
        driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        assert driver.cuInit(0) == 0 and driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
        check()
    else:
        torch.ones(1, device="cuda")
        green = torch.cuda.GreenContext.create(num_sms=int(sys.argv[1]), device_id=0)
        green.set_context()
        check()
        green.pop_context()
        check()
        with torch.cuda.stream(green.Stream()):
            check()
    print("right")
"""


@pytest.mark.parametrize("context", [8, 32, "own"])
def test_in_a_green_context_or_one_of_the_callers_own(context):
    assert output_of(start_python(SCRIPT, context)).endswith("right\n")
