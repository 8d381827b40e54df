import array
import logging
import mmap
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import zmlc

ADD = """(%x: tensor<4096xf32>, %t: tensor<4096xf32> {tf.aliasing_output = 0 : i32})
  -> tensor<4096xf32> { %y = stablehlo.add %x, %t : tensor<4096xf32>
  return %y : tensor<4096xf32> }"""


class Foreign:
    """Something that has only DLPack, in its present form or the one before 1.0."""

    def __init__(self, array, is_old=False):
        self.__dlpack_device__ = array.__dlpack_device__
        self.__dlpack__ = (lambda: array.__dlpack__()) if is_old else array.__dlpack__


def test_a_stablehlo_file_gives_the_results_of_jax(fixtures, tmp_path):
    folder = fixtures / "jax"
    flags = {"weights": folder / "weights.safetensors", "arg_names": folder / "names.json"}
    model = zmlc.load(zmlc.compile(folder / "mlp.mlir", tmp_path / "-m é.zmlc", **flags))
    (signature,) = model.entry().signatures
    assert signature.inputs == [zmlc.Parameter("x", "float32", (2, 4), False)]
    results = model(**np.load(folder / "x.npz"))
    assert list(results) == ["result0", "result1"] and model.platform == "cpu"
    # The file's arrays lie at its end.
    stored = (folder / "expected.safetensors").read_bytes()[-32:]
    assert np.allclose(results["result0"].ravel(), np.frombuffer(stored, "f4", 6), atol=1e-6)
    assert results["result1"].tolist() == np.frombuffer(stored, "i4", 2, 24).tolist()


DTYPES = {
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{"ui8": "uint8", "ui64": "uint64", "i1": "bool", "f16": "float16", "f64": "float64"},
    **{"complex<f32>": "complex64", "bf16": ml_dtypes.bfloat16, "i4": ml_dtypes.int4},
    **{"f8E5M2": ml_dtypes.float8_e5m2},
}


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_comes_back(same, name):
    x = np.array([0, 1, -3]).astype(DTYPES[name])
    (y,) = same(f"3x{name}")(x).values()
    assert (y.dtype, y.tolist(), y.flags.writeable) == (x.dtype, x.tolist(), True)


@pytest.mark.parametrize("size", [3, 64])
def test_any_layout_gives_the_same(same, size):
    model = same(f"{size}x{size}xf32")
    x = np.arange(4 * size * size, dtype="f4").reshape(2 * size, -1)
    plain = x[:size, :size].copy()
    frozen, odd = plain.view(), np.frombuffer(b"." + plain.tobytes(), "f4", offset=1)
    frozen.flags.writeable = False
    views = [plain, frozen, plain.T, x[::2, ::-2], np.broadcast_to(plain[0], plain.shape)]
    for each in [*views, odd.reshape(plain.shape), plain.astype(">f4"), plain.tolist()]:
        assert np.array_equal(model(x=each)["result0"], each)
    for each in views:
        assert np.array_equal(model(Foreign(each))["result0"], each)
    before = sys.getrefcount(plain)
    assert np.array_equal(model(Foreign(plain, is_old=True))["result0"], plain)
    assert sys.getrefcount(plain) == before


def test_a_result_stays_as_it_was_when_later_calls_reuse_small_inputs(program):
    type = "tensor<2x2xi32>"
    text = f"(%a: {type}, %b: {type}) -> ({type}, {type}) {{ return %b, %a : {type}, {type} }}"
    swap, x = zmlc.load(program(text)).entry(), np.arange(4, dtype="i4").reshape(2, 2)
    results = [swap.on_device(x + at, x - at) for at in range(20)]
    for at, result in enumerate(results):
        assert np.array_equal([it.numpy() for it in result.values()], [x - at, x + at])


def test_a_large_result_is_its_callers_own_and_outlives_its_model(program):
    type = "tensor<1024x512xf32>"
    text = f"(%a: {type}) -> ({type}, {type}) {{ return %a, %a : {type}, {type} }}"
    model, x = (
        zmlc.load(program(text)),
        np.frombuffer(mmap.mmap(-1, 2 << 20), "f4").reshape(1024, -1),
    )
    results = [it for _ in range(3) for it in model(x).values()]
    del model
    assert not any(it.flags.owndata for it in results)
    for at, result in enumerate(results):
        result += at
    assert [(it.min(), it.max()) for it in [x, *results]] == [
        (0, 0),
        *((at, at) for at in range(6)),
    ]


def test_scalars_and_empty_arrays_work(same):
    scalar = same("i8")
    assert [scalar(it)["result0"].item() for it in (-5, True, np.int8(7))] == [-5, 1, 7]
    assert same("2xf32")(array.array("f", [1, 2]))["result0"].tolist() == [1, 2]
    assert same("0x3xf32")(Foreign(np.zeros((0, 3), "f4")))["result0"].shape == (0, 3)
    for wrong, cause in [(300, "out of bounds"), (1.5, "must be int8"), ("1", "no dtype")]:
        with pytest.raises(zmlc.ArgumentError, match=f"input `x`: .*{cause}"):
            scalar(wrong)


def resident_peak():
    with open("/proc/self/status") as status:
        return next(int(it.split()[1]) << 10 for it in status if it.startswith("VmHWM"))


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_an_aligned_array_is_not_copied(program, wrap):
    size, type = 1 << 28, "tensor<67108864xf32>"
    text = f"""(%x: {type}) -> tensor<1xf32> {{
      %y = stablehlo.slice %x [9:10] : ({type}) -> tensor<1xf32> return %y : tensor<1xf32> }}"""
    model, pages = zmlc.load(program(text)), mmap.mmap(-1, size + 4096)
    model.entry().preload()
    growth = []
    for offset in 0, 4:
        x = np.frombuffer(pages, "f4", size // 4, offset)
        x[9] = 5
        with open("/proc/self/clear_refs", "w") as counters:
            counters.write("5")
        before = resident_peak()
        assert model(wrap(x))["result0"] == [5]
        growth.append(resident_peak() - before)
    assert growth[0] < size / 8 < growth[1]


def test_a_donated_buffer_is_consumed_only_by_a_call_that_runs(program):
    model = zmlc.load(program(ADD, ["x", "state.total"]))
    add, ones = model.entry("main"), np.ones(4096, "f4")
    x, (total,) = model.upload(ones), add.zeros("state").values()
    for _ in range(3):
        old, total = total, add.on_device(x.donate(), total.donate())["result0"]
    assert (old.donated, x.donated, total.shape, total.dtype) == (True, False, (4096,), "float32")
    for inputs, cause in [((x, old), "was donated"), ((total, total.donate()), "in use")]:
        with pytest.raises(zmlc.ArgumentError, match=cause):
            add(*inputs)
    with pytest.raises(zmlc.ArgumentError, match="`x` = 5"):
        add(ones[:5], total.donate())
    assert np.asarray(total)[7] == np.from_dlpack(total)[7] == total.numpy()[7] == 3
    assert (add(x, **{"state.total": ones})["result0"][0], ones[0]) == (2, 1)


def test_a_buffer_is_copied_unless_it_is_donated(program):
    model = zmlc.load(program(ADD))
    total = model.upload(np.ones(4096, "f4"))
    assert [model(total, total)["result0"][7] for _ in range(2)] == [2, 2]
    assert not total.donated and total.numpy()[7] == 1


@pytest.mark.parametrize("declared", ["pad", "batch"])
def test_a_refused_call_consumes_nothing_where_sizes_vary(tmp_path, declared):
    files = {tmp_path / f"{size}.mlir": ADD.replace("4096", size) for size in ("8", "16")}
    for file, text in files.items():
        file.write_text(f"func.func @main{text}")
    path = zmlc.compile(list(files), tmp_path / "m.zmlc", **{declared: "arg0:0"})
    model, ones = zmlc.load(path), np.ones(9, "f4")
    total = model.upload(ones)
    for cause, fails in [
        ("f64", lambda: model(ones.astype("f8"), total.donate())),
        ("5", lambda: model(ones[:5], total.donate())),
        ("twice", lambda: model(ones, total.donate(), arg0=ones)),
        ("another device or platform", lambda: zmlc.load(path, threads=3)(ones, total.donate())),
    ]:
        with pytest.raises(zmlc.ArgumentError, match=cause):
            fails()
    assert model(ones, total.donate())["result0"].tolist() == [2] * 9 and total.donated


def test_an_overwritten_file_changes_no_answer_and_a_dropped_model_is_unmapped(program, tmp_path):
    type, size = "tensor<400000xf32>", 400_000
    text = f"""(%w: {type}, %x: {type}) -> {type} {{
      %y = stablehlo.add %w, %x : {type} return %y : {type} }}"""
    paths, x, maps = [], np.ones(size, "f4"), Path("/proc/self/maps")
    for value in 1, 5:
        np.savez(tmp_path / "w.npz", w=x * value)
        paths.append(program(text, ["w", "x"], weights=tmp_path / "w.npz"))
    before, model = maps.read_text().count("zmlc-snapshots"), zmlc.load(paths[0])
    for content in paths[1].read_bytes(), b"":
        paths[0].write_bytes(content)
        assert (model(x)["result0"] == 2).all()
    assert maps.read_text().count("zmlc-snapshots") == before + 1
    del model
    assert maps.read_text().count("zmlc-snapshots") == before


def test_a_batch_is_padded_and_split(program):
    text = "(%x: tensor<2x3xi32>) -> tensor<2x3xi32> { return %x : tensor<2x3xi32> }"
    model, x = zmlc.load(program(text, batch="arg0:0")), np.arange(15, dtype="i4").reshape(5, 3)
    assert np.array_equal(model(x)["result0"], x)


def test_errors_name_their_cause(same, tmp_path):
    model, x = same("2xf32"), np.zeros(2, "f4")
    (tmp_path / "cut.zmlc").write_bytes(model.path.read_bytes()[:200])
    for error, cause, fails in [
        (ValueError, r"f64\[2\]", lambda: model(np.zeros(2))),
        (ValueError, "no input `y`", lambda: model(y=x)),
        (ValueError, "`x` was not given", model),
        (ValueError, "`x` was given twice", lambda: model(x, x=x)),
        (ValueError, "2 were given", lambda: model(x, x)),
        (ValueError, "no entry 'other'", lambda: model.entry("other")),
        (ValueError, "`threads` cannot be -1", lambda: zmlc.load(model.path, threads=-1)),
        (ValueError, "no device 3", lambda: zmlc.load(model.path, device=3)),
        (ValueError, "not a text generator", lambda: zmlc.Generator(model)),
        (FileNotFoundError, "absent.zmlc", lambda: zmlc.load(tmp_path / "absent.zmlc")),
        (zmlc.FileError, "damaged", lambda: zmlc.load(tmp_path / "cut.zmlc")),
        (zmlc.PlatformError, "rocm", lambda: zmlc.load(model.path, platform="rocm")),
    ]:
        with pytest.raises(error, match=cause) as caught:
            fails()
        assert isinstance(caught.value, zmlc.Error)


def test_strict_refuses_what_otherwise_logs_a_warning(program, caplog):
    path = program(ADD, target=["portable"])
    with pytest.raises(zmlc.FileError, match="strict"):
        zmlc.load(path, strict=True).entry().preload()
    zmlc.load(path).entry().preload()
    ((name, level, message),) = caplog.record_tuples
    assert (name, level) == ("zmlc", logging.WARNING) and "is being compiled" in message
