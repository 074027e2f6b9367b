"""Reads what `optimize` did from the jaxpr, and compares it with the function that it was given."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

import jaxgrad
from tests.support.harness import custom_calls, noise, with_vjp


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


LAYERS = {f"{name}{end}" for name in ("attention", "exp_sums", "norm") for end in ("", "_grad")}


def _forced(f, args, want):
    """What `f` traces to with every candidate taken, and the layers that it then calls."""
    with jaxgrad.default_implementation("kernel"):
        traced = jaxgrad.jit(lambda *args: f(*args)).trace(*args)
        program = traced.lower().compile()
    assert_equivalent(program(*args), jax.jit(want or f)(*args))
    return traced.jaxpr, [name for name in custom_calls(program) if name in LAYERS]


def layers_in(f, *args, want=None):
    """The kernels of layers that `f` compiles to, once its results are checked."""
    return _forced(f, args, want)[1]


def assert_layer_is_absorbed(kernel, f, *args):
    """Each pass is one call, and XLA is left no exponential or root of its own."""
    cotangent = jax.tree.map(lambda y: noise(y.shape, y.dtype, 9), jax.eval_shape(f, *args))
    jaxpr, found = _forced(with_vjp(f), (cotangent, *args), None)
    assert found == [kernel, f"{kernel}_grad"]
    left = (
        e
        for eqn in jaxpr.eqns
        if eqn.primitive.name != "rewritten"
        for e in equations(jaxpr.jaxpr.replace(eqns=[eqn]))
    )
    arrays = {eqn.primitive.name for eqn in left if eqn.outvars[0].aval.ndim}
    assert not arrays & {"exp", "logistic", "rsqrt", "sqrt"}
