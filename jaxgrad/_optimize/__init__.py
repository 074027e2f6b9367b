"""`optimize`: rewrites a traced program to use jaxgrad's ops.

inline.py flattens nested `jit`s, and graph.py indexes the result. Each rule in rules.py then offers
one of our ops in place of an equation. placement.py takes the offers that pay, going by memory.py,
and emit.py turns those into equations. program.py runs these steps at every level of control flow.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jaxgrad import _tracing
from jaxgrad._config import resolve
from jaxgrad._optimize.program import rewrite

P = ParamSpec("P")
T = TypeVar("T")


def optimize(f: Callable[P, T]) -> Callable[P, T]:
    """Rewrites the tiles, repeats, flips, products and average pooling in ``f`` to jaxgrad's.

    Neighbouring ops are fused into one call. An op gets its kernel where its arrays are written to
    memory anyway, and is left to XLA where XLA would fuse it away. Gradients are recognised too,
    so ``optimize`` may go on either side of `jax.grad`; outside, it sees more.

    Args:
      f: a pure function of pytrees. As under `jax.jit`, arrays are traced. Every other leaf, such
        as a Python number or a string, is static and must be hashable.

    Returns:
      A compiled function with the arguments, results and effects of ``f``.

    Examples:
      >>> @jaxgrad.optimize
      ... def upsample(x, factor):
      ...     return jnp.repeat(jnp.repeat(x, factor, 0), factor, 1)
      >>> upsample(jnp.array([[1, 2], [3, 4]]), factor=2)
      Array([[1, 1, 2, 2],
             [1, 1, 2, 2],
             [3, 3, 4, 4],
             [3, 3, 4, 4]], dtype=int32)
      >>> [row.op for row in jaxgrad.explain(upsample, jnp.ones((64, 64)), factor=2)]
      ['repeat']
    """
    if not callable(f):
        raise TypeError(f"optimize: f must be a function, got {type(f)}")

    def run(arguments: _tracing.Skeleton, *arrays: Any) -> tuple[_tracing.Skeleton, list[Any]]:
        flat = _tracing.on_arrays(f, arguments)
        traced, (results, _) = jax.make_jaxpr(flat, return_shape=True)(*arrays)
        jaxpr = rewrite(traced.jaxpr, resolve(None))
        return results, jax.core.eval_jaxpr(jaxpr, traced.consts, *arrays)

    run.__name__ = getattr(f, "__name__", type(f).__name__)  # Names the program in profiles.
    compiled = jax.jit(run, static_argnums=0)

    @functools.wraps(f, updated=())
    def optimized(*args: P.args, **kwargs: P.kwargs) -> T:
        arguments, arrays = _tracing.split((args, kwargs))
        try:
            results, outputs = compiled(arguments, *arrays)
        except ValueError:
            _check_hashable(args=args, kwargs=kwargs)
            raise
        return results.filled(outputs)

    return optimized


def _check_hashable(**arguments: Any) -> None:
    for name, tree in arguments.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            if not _tracing.is_array(leaf) and type(leaf).__hash__ is None:
                raise TypeError(
                    f"optimize: {name}{jax.tree_util.keystr(path)} must be an array or hashable, "
                    f"got {type(leaf)}"
                ) from None
