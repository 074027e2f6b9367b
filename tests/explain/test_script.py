"""`python -m jaxgrad run --explain`."""

import json
import re
import subprocess
import sys

import jax
import pytest

SCRIPT = """
import functools, sys
import jax, jax.numpy as jnp

def loss(w, x, key):
    x = x + jax.random.normal(key, ())
    return jax.lax.reduce_window(x * w, 0.0, jax.lax.add, (3, 3), (2, 2), "SAME").std()

@functools.partial(jax.jit, donate_argnums=0)
def train_step(w, x, key, rate):
    return w - rate * jax.grad(loss)(w, x, key)

w = jnp.ones((64, 64))
for rows in (64, 64, 1):
    x = jnp.sin(jnp.arange(rows * 64.0)).reshape(rows, 64)
    old, w = w, train_step(w, x, jax.random.key(0), 0.1)
    assert old.is_deleted()
jax.jit(lambda x: x[::-1]).lower(w)
print(sys.argv[1:])
sys.exit(3)
"""


def run(folder, script, *options):
    (folder / "train.py").write_text(script)
    command = [sys.executable, "-m", "jaxgrad", "run", *options, folder / "train.py", "--explain"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="these are the CPU's rules")
def test_it_measures_the_steps_of_an_unedited_script(tmp_path):
    done = run(tmp_path, SCRIPT, "--explain", "--json", tmp_path / "report.json")
    assert (done.returncode, done.stdout) == (3, "['--explain']\n"), done.stderr
    assert done.stderr.count("==== train_step at") == 1
    [step] = json.loads((tmp_path / "report.json").read_text()).values()
    assert [row["op"] for row in step["rows"]] == ["avg_pool", "avg_pool_grad"]
    assert step["rows"][0]["source"].endswith("train.py:7")
    assert step["step"]["difference"]["absolute"] < 1e-6
    verdict = " ".join(done.stderr.split("==== The whole script")[1].split())
    assert re.search(r"train_step train.py:9 3 .*x <lambda> .* little of the time", verdict)
    assert "Without jaxgrad they would take about" in verdict


def test_a_function_that_outlasts_the_budget_is_not_run_again(tmp_path):
    script = """
import jax

chain = jax.jit(lambda x: jax.lax.fori_loop(0, 10**7, lambda i, x: jax.numpy.sin(x), x))
print(chain(1.0) > 0)
"""
    done = run(tmp_path, script, "--budget", "0.001")
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    assert "it needs a --budget of over" in done.stderr and "no verdict" in done.stderr


def test_a_script_with_no_jit_is_told_so(tmp_path):
    done = run(tmp_path, "import jax.numpy as jnp; jnp.flip(jnp.ones(3))", "--explain")
    assert "jitted no function" in done.stderr and done.returncode == 0


def test_a_function_of_a_ref_is_explained_and_the_ref_left_alone(tmp_path):
    script = """
import jax, jax.numpy as jnp

def add(total, x):
    total[...] += jax.lax.reduce_window(x, 0.0, jax.lax.add, (3,), (1,), "SAME")

total, other = (jax.new_ref(jnp.zeros(4096)) for _ in range(2))
jax.jit(add)(total, jnp.ones(4096))
jax.jit(lambda x: add(other, x))(jnp.ones(4096))
print(total[5], other[5])
"""
    done = run(tmp_path, script, "--explain")
    assert (done.returncode, done.stdout) == (0, "3.0 3.0\n"), done.stderr
    assert "could not explain" not in done.stderr and "avg_pool" in done.stderr
