"""`make demo`, `python -m jaxgrad` and `python -m bench`, at small sizes."""

import json
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import bench.__main__
import jaxgrad.__main__
from bench import cases, drawn, small_programs
from examples import demo
from jaxgrad._commands import check


def test_the_demo_learns_as_jnp_does_and_times_every_op(capsys):
    ours, plain = demo.main(small=True)
    assert ours[-1] < ours[0] / 2
    np.testing.assert_allclose(ours, plain, rtol=1e-3)
    output = capsys.readouterr().out
    for kernel in ("expand", "reduce", "multiply", "multiply_grad", "reverse", "pool", "pool_grad"):
        assert f"jaxgrad_{kernel}_v1" in output
    assert output.count("| backward |") == 6
    rows = [line.split("|")[2:6] for line in output.splitlines() if ".jit" in line]
    losses = np.array(rows, float)
    assert losses[0, -1] < 0.9 * losses[0, 0]
    np.testing.assert_allclose(losses, [losses[0]] * 3, atol=2e-3)


@pytest.fixture
def one_device(monkeypatch):
    first = jax.local_devices()[:1]
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: first)


def test_the_self_check_passes(one_device, capsys):
    assert jaxgrad.__main__.main() == 0
    assert capsys.readouterr().out.count(": ok") == 15


def test_the_self_check_fails_if_a_kernel_differs(one_device, monkeypatch, capsys):
    def wrong(x):
        return x * (1.01 if jaxgrad._base.config.resolve(None) == "kernel" else 1)

    monkeypatch.setattr(
        check,
        "OPS",
        {0: SimpleNamespace(name="wrong", example=wrong, on_gpu=True)},
    )
    assert jaxgrad.__main__.main() == 1
    assert "wrong and its gradient: DIFFERS" in capsys.readouterr().out


def run_bench(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["bench", *map(str, arguments)])
    bench.__main__.main()


def test_the_benchmark_saves_a_run_and_compares_two(monkeypatch, tmp_path, capsys):
    path = tmp_path / "run.json"
    options = [
        "--op",
        "tile",
        "--match",
        "(16,32) float32",
        "--against",
        "jnp",
        "xla",
        "--rounds",
        1,
    ]
    run_bench(monkeypatch, *options, "--out", path)
    run = json.loads(path.read_text())
    assert [(row["pass"], *row["seconds"]) for row in run["ops"]] == [
        (p, "kernel", "xla", "jnp") for p in ("forward", "backward")
    ]

    for row in run["ops"]:
        row["seconds"]["kernel"] /= 4
    (tmp_path / "faster.json").write_text(json.dumps(run))
    capsys.readouterr()
    run_bench(monkeypatch, "--compare", path, tmp_path / "faster.json")
    assert (
        capsys.readouterr().out.splitlines()[-1].replace(" ", "")
        == "|geometricmean|4.00x|1.00x|1.00x|"
    )


def test_a_seed_draws_the_same_valid_cases_each_time():
    first, again, other = (drawn.drawn_cases(seed) for seed in (1, 1, 2))
    assert [c.name for c in first] == [c.name for c in again] != [c.name for c in other]
    for case in first[::5]:
        types = [*(jax.ShapeDtypeStruct(s, case.dtype) for s in case.shapes), *case.integers]
        assert jax.eval_shape(case.ours, *types) == jax.eval_shape(case.native, *types)


def test_the_small_programs_are_drawn_alike_and_the_worst_is_printed(monkeypatch, tmp_path, capsys):
    first, again, other = (small_programs.drawn(seed, 15)[0] for seed in (1, 1, 2))
    assert first == again != other
    monkeypatch.setattr(small_programs, "COUNT", 16)
    run_bench(monkeypatch, "--suite", "small", "--match", "flip", "--out", tmp_path / "run.json")
    assert "Of 1 programs" in capsys.readouterr().out


def test_the_benchmark_stops_at_a_wrong_result(monkeypatch, tmp_path):
    case = cases.Case("flip", "wrong", ((8,),), np.float32, jaxgrad.flip, lambda x: x, None)
    monkeypatch.setattr(bench.__main__, "all_cases", lambda: [case])
    with pytest.raises(SystemExit, match="jnp gave a wrong result"):
        run_bench(monkeypatch, "--against", "jnp", "--out", tmp_path / "run.json")
