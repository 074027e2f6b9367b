"""Reads what `optimize` did from the jaxpr, and compares it with the function that it was given."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

import jaxgrad
from tests.support.harness import custom_calls


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def primitives(f, *args, **kwargs):
    """The names of all the primitives in `f`, at any depth."""
    traced = jax.make_jaxpr(lambda: f(*args, **kwargs))()
    return [eqn.primitive.name for eqn in equations(traced.jaxpr)]


def ours(f, *args, **kwargs):
    """Those of jaxgrad among them, such as ["tile", "tile_grad"]."""
    names = primitives(f, *args, **kwargs)
    return [name.removeprefix("jaxgrad_") for name in names if name.startswith("jaxgrad_")]


def kernels(f, *args):
    """The kernels that `f` compiles to, sorted."""
    return sorted(custom_calls(jax.jit(f).lower(*args).compile()))


def assert_equivalent(got, want):
    """The same structure and types, and values that differ only by the order of sums."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert jax.typeof(a) == jax.typeof(b)
        if not jnp.issubdtype(a.dtype, jnp.inexact):
            np.testing.assert_array_equal(a, b)
            continue
        # A sum's error follows its terms, which are about 1 even where they cancel.
        scale = np.abs(np.nan_to_num(np.asarray(b), posinf=0, neginf=0)).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=0, atol=64 * jnp.finfo(a.dtype).eps * scale)


def rewritten(f, *args, implementation="kernel"):
    """Our ops in `optimize(f)`, once its results are checked. "kernel" takes every candidate."""
    want = jax.jit(f)(*args)
    with jaxgrad.default_implementation(implementation):
        optimized = jaxgrad.optimize(f)
        assert_equivalent(optimized(*args), want)
        return ours(optimized, *args)


def backward(f):
    """(cotangent, *args) -> gradients, with no forward pass."""
    return lambda cotangent, *args: jax.vjp(f, *args)[1](cotangent)


def sum_pool(x, window, strides, padding="VALID", **dilations):
    zero = np.zeros((), x.dtype)
    return jax.lax.reduce_window(
        x, zero, jax.lax.add, tuple(window), tuple(strides), padding, **dilations
    )
