import pytest
from support.processes import output_of, start_python


@pytest.mark.parametrize("before", ["import matmill; matmill.matmul(a, a)", "torch.from_numpy(a).exp()"])
def test_a_child_forked_after_threaded_work_computes_too(before):
    code = f"""
        import os, signal, numpy, torch
        torch.set_num_threads(2)
        a = numpy.ones((512, 512), numpy.float32)
        {before}
        if os.fork() == 0:
            signal.alarm(60)
            import matmill
            os._exit(int(matmill.matmul(a, a).min() != 512))
        print("child:", os.wait()[1])
    """
    assert "child: 0" in output_of(start_python(code))
