import concurrent.futures
import multiprocessing
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

import zmlc

SLOW = """(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %most = stablehlo.constant dense<100> : tensor<i32>
  %r:2 = stablehlo.while(%i = %zero, %y = %x) : tensor<i32>, tensor<512x512xf32> cond {
    %more = stablehlo.compare LT, %i, %most : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %j = stablehlo.add %i, %one : tensor<i32>
    %z = stablehlo.dot %y, %y : (tensor<512x512xf32>, tensor<512x512xf32>) -> tensor<512x512xf32>
    stablehlo.return %j, %z : tensor<i32>, tensor<512x512xf32>
  }
  return %r#1 : tensor<512x512xf32> }"""


def python(code, *arguments):
    words = [sys.executable, "-c", code, *arguments]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def test_a_call_lets_other_threads_run(program):
    model, x, order = zmlc.load(program(SLOW)), np.eye(512, dtype="f4"), []
    # Its result stays on the device, so that only the run itself can let go of the GIL.
    entry, started = model.entry(), threading.Event()
    other = threading.Thread(target=lambda: started.wait() and order.append("other"))
    other.start()
    entry.preload()
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        started.set()
        entry.on_device(x)
        order.append("call")
    finally:
        sys.setswitchinterval(usual)
    other.join()
    assert order == ["other", "call"]


def continued(generator):
    return "".join(generator.generate("the cat", max_tokens=6))


def work(entry, generator):
    return entry([1, 2])["result0"].tolist(), continued(generator)


def test_threads_share_a_model_and_a_generator(same, llama):
    given = same("2xi32"), zmlc.Generator(llama)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: work(*given), range(12))) == [work(*given)] * 12


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_multiprocessing_works_after_the_parent_has_run_them(same, llama, method):
    model, generator = same("2xi32"), zmlc.Generator(llama, threads=1)
    expected = work(model, generator)
    context = multiprocessing.get_context(method)
    with context.Pool(2) as pool:
        tasks = [(model, generator), (model.entry(), generator)]
        assert pool.starmap_async(work, tasks).get(300) == [expected] * 2
    # A fork hands these over without pickling them.
    child = context.Process(target=work, args=(model, generator))
    child.start()
    child.join(300)
    assert (child.exitcode, work(model, generator)) == (0, expected)


def test_a_pickle_holds_the_whole_path_and_the_options(program, monkeypatch):
    path = program(
        "(%x: tensor<i32>) -> tensor<i32> { return %x : tensor<i32> }", target="portable"
    )
    monkeypatch.chdir(path.parent)
    pickled = pickle.dumps(zmlc.load(path.name, strict=True))
    monkeypatch.chdir("/")
    with pytest.raises(zmlc.FileError, match="strict") as caught:
        pickle.loads(pickled)(1)
    assert len(pickled) < 1000 and str(pickle.loads(pickle.dumps(caught.value))) == str(
        caught.value
    )


@pytest.mark.parametrize("prompt", [1, 130_000])
def test_ctrl_c_stops_a_generation_and_the_reading_of_a_prompt(llama, prompt):
    code = """if True:
        import os, signal, sys, threading, zmlc
        generator = zmlc.Generator(sys.argv[1])
        generator.warm_up()
        generation = generator.generate([70] * int(sys.argv[2]), logit_bias={70: 99})
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            "".join(generation)
        except KeyboardInterrupt:
            print(generation.finish, bool(generation.ids), bool(next(generator.generate("the"))))
    """
    assert python(code, llama, str(prompt)) == f"None {prompt == 1} True"


def test_loading_leaves_the_environment_to_other_threads(same):
    code = """if True:
        import os, subprocess, sys, threading, zmlc
        stop, names = threading.Event(), []
        def write():
            while not stop.wait(1e-4) and len(names) < 5000:
                names.append(f"ZMLC_TEST_{len(names)}")
                os.environ[names[-1]] = "1"
        writer = threading.Thread(target=write)
        writer.start()
        models = [zmlc.load(sys.argv[1], threads=1 + it) for it in range(8)]
        stop.set()
        writer.join()
        printed = subprocess.check_output(["env", "-0"], text=True)
        seen = {it.partition("=")[0] for it in printed.split("\\0") if it}
        print(bool(names), sorted(seen ^ set(os.environ)), models[-1](4)["result0"])
    """
    assert python(code, same("i32").path) == "True [] 4"
