from support import output_of, start_python


def test_a_child_forked_after_a_threaded_product_computes_too():
    code = """
        import os, signal, numpy, torch, matmill
        torch.set_num_threads(2)
        a = numpy.ones((512, 512), numpy.float32)
        matmill.matmul(a, a)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int(matmill.matmul(a, a).min() != 512))
        print("child:", os.wait()[1])
    """
    assert "child: 0" in output_of(start_python(code))
