"""One small call of each op, beside the same function in plain jnp.

Every operand that has a leading axis of 4 may be sharded along it: no op here mixes that axis.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgrad
from jaxgrad._base.config import resolve
from jaxgrad.ops.edges.primitives import messages_p
from jaxgrad.ops.edges.spec import Edges
from jaxgrad.ops.primitive import bind
from tests.support import layers, oracle
from tests.support.harness import noise


@dataclass(frozen=True)
class Case:
    ours: Callable
    plain: Callable
    args: tuple
    forward: str  # The kernel of the op itself.
    backward: str  # The kernel that its gradient needs.
    linear: bool = True  # In each operand.
    has_custom_vjp: bool = True  # Otherwise its gradient is the transpose of its JVP.
    also_backward: tuple = ()  # The other calls of a pullback to every operand.
    # If so, it has no kernel for float64, and its tangents come from the XLA version.
    is_smooth: bool = False
    has_cuda: bool = True


def real(*shape):
    return noise(shape, jnp.float32)


def cplx(*shape):
    return noise(shape, jnp.complex64, seed=1)


def _by_matrices(*matrices):
    """Pools the axes after the first two, each by a matrix of weights."""

    def pool(x):
        for axis, matrix in enumerate(matrices, 2):
            means = jnp.tensordot(x, matrix.astype(x.dtype), (axis, 1), precision="highest")
            x = jnp.moveaxis(means, -1, axis)
        return x

    return pool


def _mirrored(half):
    tail = jnp.conj(jnp.roll(half[:, ::-1, 2:0:-1], 1, axis=1))
    return jnp.concatenate([half, tail], axis=2)


def _plain_mul_grad(x, y, dout, conjugate=False):
    if not conjugate:
        return jax.vjp(jnp.multiply, x, y)[1](dout)
    return tuple(map(jnp.conj, jax.vjp(jnp.multiply, x, y)[1](jnp.conj(dout))))


def _maxima(x):
    """Of windows of 2 by 3 at a stride of 1 by 2, in maps of 3 by 5."""
    taps = [x[:, :, i : i + 2, j : j + 3 : 2] for i in range(2) for j in range(3)]
    return functools.reduce(lambda a, b: jnp.where(a >= b, a, b), taps)


def _depthwise(conv):
    layout = "NWC", "WIO", "NWC"
    return lambda x, w: conv(x, w, (2,), [(1, 1)], None, None, layout, 2, precision="highest")


def _messages(x, w):
    """Of each example, along the same edges."""
    return jax.vmap(lambda x, w: jax.ops.segment_sum(x[SENDERS] * w, IDS, 3))(x, w)


def _our_messages(x, w):
    def one(x, w):
        return bind(messages_p, Edges(0, 3, 3), resolve(None), x, IDS[:, None], SENDERS[:, None], w)

    return jax.vmap(one)(x, w)


def _linear_matrix(size, count):
    return oracle.linear_matrix(size, count).along(0, np.eye(size))


def _layer(ours, plain, args, kernel):
    """Its gradient reads what the forward pass keeps."""
    flags = dict.fromkeys(("linear", "has_custom_vjp", "has_cuda"), False) | {"is_smooth": True}
    return Case(ours, plain, args, kernel, f"{kernel}_grad", also_backward=(kernel,), **flags)


IDS, SENDERS = np.array([[2, 0, 2, 7, 0], [1, 1, 0, 2, 2]], np.int32)
COUNTS = np.array([2, 0, 3], np.int32)

CASES = {
    "tile": Case(
        lambda x: jaxgrad.tile(x, (2, 3)),
        lambda x: jnp.tile(x, (2, 3)),
        (real(4, 3, 2),),
        "expand",
        "reduce",
    ),
    "repeat": Case(
        lambda x: jaxgrad.repeat(x, (2, 3), (1, 2)),
        lambda x: jnp.repeat(jnp.repeat(x, 2, 1), 3, 2),
        (cplx(4, 3, 2),),
        "expand",
        "reduce",
    ),
    "ragged repeat": Case(
        lambda x: jaxgrad.repeat(x, COUNTS, 1),
        lambda x: jnp.concatenate([x[:, :1]] * 2 + [x[:, 2:]] * 3, axis=1),
        (real(4, 3, 2),),
        "ragged_expand",
        "segment_sum",
    ),
    "flip": Case(
        lambda x: jaxgrad.flip(x, (1, -1)),
        lambda x: jnp.flip(x, (1, -1)),
        (real(4, 3, 2),),
        "reverse",
        "reverse",
    ),
    "multiply": Case(
        jaxgrad.multiply, jnp.multiply, (real(4, 3, 1), real(2)), "multiply", "multiply_grad"
    ),
    "real times complex": Case(
        jaxgrad.multiply, jnp.multiply, (real(4, 1, 2), cplx(3, 2)), "multiply", "multiply_grad"
    ),
    "mul_conj": Case(
        jaxgrad.mul_conj,
        lambda x, y: x * jnp.conj(y),
        (cplx(4, 3, 2), cplx(3, 1)),
        "multiply",
        "multiply_grad",
    ),
    "mul_grad": Case(
        jaxgrad.mul_grad,
        _plain_mul_grad,
        (cplx(4, 1, 2), real(3, 1), cplx(4, 3, 2)),
        "multiply_grad",
        "multiply",
        has_custom_vjp=False,
        also_backward=("multiply", "multiply_grad"),
    ),
    "conjugate mul_grad": Case(
        lambda *args: jaxgrad.mul_grad(*args, conjugate=True),
        lambda *args: _plain_mul_grad(*args, conjugate=True),
        (cplx(4, 3, 1), cplx(2), cplx(4, 3, 2)),
        "multiply_grad",
        "multiply",
        has_custom_vjp=False,
        also_backward=("multiply", "multiply_grad"),
    ),
    "avg_pool3d": Case(
        lambda x: jaxgrad.avg_pool3d(x, (2, 1, 3), 2, (0, 0, 1), True, False),
        _by_matrices(
            oracle.sliding_matrix(2, 2, 2, 0, 0)[0],
            oracle.sliding_matrix(3, 1, 2, 0, 0)[0],
            oracle.sliding_matrix(4, 3, 2, 1, 1, ceil_mode=True, count_padding=False)[0],
        ),
        (real(4, 1, 2, 3, 4),),
        "pool",
        "pool_grad",
    ),
    "adaptive pooling": Case(
        lambda x: jaxgrad.adaptive_avg_pool2d(x, (2, 3)),
        _by_matrices(oracle.adaptive_matrix(5, 2), oracle.adaptive_matrix(2, 3)),
        (real(4, 1, 5, 2),),
        "pool",
        "pool_grad",
    ),
    "max_pool2d": Case(
        lambda x: jaxgrad.max_pool2d(x, (2, 3), (1, 2)),
        _maxima,
        (real(4, 1, 3, 5),),
        "max_pool",
        "max_pool_grad",
        linear=False,
        has_custom_vjp=False,
        also_backward=("max_pool",),  # For the indices.
    ),
    "depthwise convolution": Case(
        _depthwise(jaxgrad.conv_general_dilated),
        _depthwise(lax.conv_general_dilated),
        (real(4, 5, 2), real(3, 1, 2)),
        "conv",
        "conv_filter_grad",
        has_custom_vjp=False,
        also_backward=("conv",),  # For the input.
        has_cuda=False,
    ),
    "segment_sum": Case(
        jax.vmap(lambda x: jaxgrad.segment_sum(x, IDS, 3)),
        lambda x: jnp.stack([x[:, 1] + x[:, 4], 0 * x[:, 0], x[:, 0] + x[:, 2]], 1),
        (real(4, 5, 2),),
        "edge_sum",
        "edge_take",
    ),
    "messages": Case(
        _our_messages,
        _messages,
        (real(4, 3, 2), real(4, 5, 1)),
        "edge_sum",
        "edge_dots",
        has_custom_vjp=False,
        also_backward=("edge_sum",),  # For x.
    ),
    "interpolate": Case(
        lambda x: jaxgrad.interpolate(x, (5, 2), mode="bilinear"),
        _by_matrices(_linear_matrix(2, 5), _linear_matrix(3, 2)),
        (real(4, 1, 2, 3),),
        "resize",
        "resize",
    ),
    "hermitian_complete": Case(
        lambda half: jaxgrad.hermitian_complete(half, 6, (1, 2)),
        _mirrored,
        (cplx(4, 3, 4),),
        "mirror",
        "fold",
    ),
    "attention": _layer(
        functools.partial(jaxgrad.dot_product_attention, is_causal=True),
        functools.partial(layers.attention, mask=layers.band(3, 5, 5, 0)),
        (real(4, 3, 2, 2), real(4, 5, 1, 2), -real(4, 5, 1, 2), real(2, 3, 5)),
        "attention",
    ),
    "layer_norm": _layer(
        jaxgrad.layer_norm,
        lambda x, scale, bias: layers.normalized(x, -1) * scale + bias,
        (real(4, 3, 5), real(5), -real(5)),
        "norm",
    ),
    "cross-entropy": _layer(
        jaxgrad.softmax_cross_entropy,
        lambda x, labels: -(labels * jax.nn.log_softmax(x)).sum(-1),
        (real(4, 3, 5), real(4, 3, 5) ** 2 / 5),
        "exp_sums",
    ),
}


@dataclass(frozen=True)
class Sized:
    op: Callable
    shapes: list
    kernels: list  # Of the op and its gradient.
    on_gpu: tuple = ()  # Those of them that "auto" takes there, at a model's size.


def sized(n):
    """The ops on a few vectors if `n` is 1, and on tens of megabytes if it is `MODEL_SIZE`."""
    copies, ragged = ["expand", "reduce"], ["ragged_expand", "segment_sum"]
    products, pools = ["multiply", "multiply_grad"], ["pool", "pool_grad"]
    maps = [(40 * n, 9, 21)]
    return {
        "tile": Sized(lambda x: jaxgrad.tile(x, (3, 7)), [(5 * n, 3)], copies),
        "tile of a few": Sized(lambda x: jaxgrad.tile(x, 300 * n), [(3,)], copies),
        "repeat": Sized(lambda x: jaxgrad.repeat(x, 19, 1), [(9 * n, 21)], copies),
        "ragged": Sized(
            lambda x: jaxgrad.repeat(x, np.arange(37) % 5, 0), [(37, 3 * n)], ragged, (*ragged,)
        ),
        "flip": Sized(lambda x: jaxgrad.flip(x, 1), maps, ["reverse", "reverse"]),
        "multiply": Sized(jaxgrad.multiply, [(41 * n, 21), (41 * n, 1)], products),
        "outer product": Sized(
            jaxgrad.mul_conj, [(41 * n, 1, 3), (7, 3)], products, ("multiply_grad",)
        ),
        "hermitian": Sized(
            lambda x: jaxgrad.hermitian_complete(x, 21, (0, 1)), [(9 * n, 11)], ["mirror", "fold"]
        ),
        "pool": Sized(lambda x: jaxgrad.avg_pool2d(x, 3, 2, 1), maps, pools, (*pools,)),
        "pool with gaps": Sized(lambda x: jaxgrad.avg_pool1d(x, 2, 5), [(3 * n, 400)], pools),
        "max pool": Sized(
            lambda x: jaxgrad.max_pool2d(x, 3, 2, 1), maps, ["max_pool", "max_pool_grad"]
        ),
        "segment sum": Sized(
            lambda x: jaxgrad.segment_sum(x, np.arange(37) * 3 % 11, 11),
            [(37, 21 * n)],
            ["edge_sum", "edge_take"],
            ("edge_sum",),
        ),
        "interpolate": Sized(
            lambda x: jaxgrad.interpolate(x, (13, 10), mode="bilinear"),
            [(10 * n, 4, 9, 21)],
            ["resize", "resize"],
            ("resize", "resize"),
        ),
        "global pool": Sized(lambda x: jaxgrad.adaptive_avg_pool2d(x, 1), maps, pools),
        "adaptive": Sized(lambda x: jaxgrad.adaptive_avg_pool2d(x, (4, 5)), maps, pools, (*pools,)),
    }


MODEL_SIZE = 4096

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
each_linear_case = pytest.mark.parametrize(
    "case", [pytest.param(case, id=name) for name, case in CASES.items() if case.linear]
)


def only(*names):
    """Runs a test on these cases, and on the others only under the `stress` marker."""
    marks = {name: () if name in names else pytest.mark.stress for name in CASES}
    return pytest.mark.parametrize(
        "case", [pytest.param(case, id=name, marks=marks[name]) for name, case in CASES.items()]
    )


@functools.cache
def _quick_options():
    """XLA:CPU's older code generator, where jaxlib still has it, takes a third of the time."""
    options = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return None
    return options


def compiled(implementation, f, *args):
    with jaxgrad.default_implementation(implementation):
        return jax.jit(lambda *args: f(*args)).lower(*args).compile(_quick_options())


def evaluated(f, *args):
    """`f(*args)` as one program, for an `f` in plain jnp."""
    return compiled("xla", f, *args)(*args)


def scalar(f):
    """A real loss of `f` that is not linear, and tells every place and both components apart."""

    def loss(*args):
        total = 0
        for y in jax.tree.leaves(f(*args)):
            weights = noise(y.shape, y.dtype, seed=2)
            total += jnp.sum(y**3 * weights).real
        return total

    return loss


def gradient(f):
    """The gradient of `scalar(f)` for every operand."""
    return lambda *args: jax.grad(scalar(f), range(len(args)))(*args)


def assert_close(got, want):
    """The same structure, shapes and dtypes, and values within float32's error of the largest."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        allowed = 100 * jnp.finfo(b.dtype).eps * np.abs(b).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=allowed, equal_nan=False)
