"""Tools that read the program understand every op."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, jet

import jaxgrad
from tests.optimize.checks import ours
from tests.support.catalogue import assert_close, each_case, evaluated, gradient

pytestmark = pytest.mark.usefixtures("quick_compiles")


@each_case
def test_the_xla_version_is_made_of_jaxs_own_primitives(case):
    with jaxgrad.default_implementation("xla"):
        assert ours(case.ours, *case.args) == ours(gradient(case.ours), *case.args) == []
    assert ours(case.ours, *case.args)


def test_the_xla_versions_gradient_sums_in_float32():
    def total(x):
        return jaxgrad.tile(x, 4096, implementation="xla").astype(jnp.float32).sum()

    assert jax.grad(total)(jnp.ones(2, jnp.bfloat16)).tolist() == [4096, 4096]


@each_case
def test_jet(case):
    directions = tuple(np.flip(x) for x in case.args)

    def series(*args):
        return jet.jet(case.ours, args, [(u, u * 0) for u in map(jnp.asarray, directions)])[1]

    def along(f):
        return lambda *args: jax.jvp(f, args, directions)[1]

    first, second = along(case.plain), along(along(case.plain))
    want = evaluated(lambda *args: (first(*args), second(*args)), *case.args)
    got = jax.jit(series)(*case.args)
    pairs = got if isinstance(got, tuple) else [got]
    assert_close(jax.tree.leaves(list(zip(*pairs, strict=True))), jax.tree.leaves(want))


INFINITIES = np.float32([[np.inf, -np.inf, 1, 1]])


@pytest.mark.parametrize("implementation", ["kernel", "xla"])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: jaxgrad.multiply(x, 0 * x[:, 2:3]),
        lambda x: jaxgrad.avg_pool1d(x, 3),
        lambda x: jax.vjp(lambda y: jaxgrad.repeat(y, 2, 1), x[:, :2])[1](x),
    ],
)
def test_checkify_sees_the_nans_that_ops_make(f, implementation):
    with jaxgrad.default_implementation(implementation):
        checked = jax.jit(checkify.checkify(f, checkify.nan_checks))
        assert "nan generated" in checked(INFINITIES)[0].get()
        assert checked(np.ones_like(INFINITIES))[0].get() is None


def test_flops_are_counted_for_the_xla_version():
    pool = jax.jit(lambda x: jaxgrad.avg_pool1d(x, 3, 1, 1, implementation="xla"))
    assert pool.lower(np.ones((64, 64), np.float32)).cost_analysis()["flops"] >= 2 * 64 * 64
