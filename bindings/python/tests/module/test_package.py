import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import zmlc

COMMAND = Path(sys.executable).with_name("zmlc")


def run(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, **options)


def test_the_command_has_the_plugin_that_pip_installed():
    assert run(COMMAND, "--version").stdout.split()[1] == zmlc.__version__
    assert "site-packages/xla_plugins" in run(COMMAND, "plugin", "list").stdout
    assert run(sys.executable, "-m", "zmlc", "frobnicate").returncode == 2


def test_compile_has_every_flag_of_the_command():
    flags = set(re.findall(r"^ +(?:-\w, )?--([\w-]+)", run(COMMAND, "compile", "-h").stdout, re.M))
    names = {it.replace("_", "-") for it in inspect.signature(zmlc.compile).parameters}
    assert flags - names == {"help", "dim"} and "dims" in names


def test_the_stubs_match_the_module(tmp_path):
    checked = run(sys.executable, "-m", "mypy.stubtest", "zmlc._native", cwd=tmp_path)
    assert checked.returncode == 0, checked.stdout


def test_a_failed_compile_is_an_exception(program, tmp_path):
    # XLA aborts on this one.
    transpose = """(%x: tensor<2x3x4xi4>) -> (tensor<4x2x3xi4>, tensor<8x3xi4>) {
      %y = stablehlo.transpose %x, dims = [2, 0, 1] : (tensor<2x3x4xi4>) -> tensor<4x2x3xi4>
      %z = stablehlo.reshape %y : (tensor<4x2x3xi4>) -> tensor<8x3xi4>
      return %y, %z : tensor<4x2x3xi4>, tensor<8x3xi4> }"""
    for cause, fails in [
        ("^XLA gave up", lambda: program(transpose)),
        ("--absent.onnx", lambda: zmlc.compile("--absent.onnx", tmp_path / "m.zmlc")),
        ("invalid value 'f7'", lambda: program("() { return }", dtype="f7")),
        ("needs jax", lambda: zmlc.compile(abs, tmp_path / "m.zmlc", example_inputs=(1,))),
    ]:
        with pytest.raises(zmlc.CompileError, match=cause):
            fails()
    assert not list(tmp_path.iterdir())


def test_compiling_shows_progress_if_asked(program, capsys):
    for progress in True, None:
        program("(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }", progress=progress)
        assert ("compiling `main` for cpu" in capsys.readouterr().err) == bool(progress)
