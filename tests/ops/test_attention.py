"""`dot_product_attention`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgrad
from tests.support.catalogue import assert_close, compiled
from tests.support.harness import dtype_name, noise, on_the_cpu, with_vjp
from tests.support.layers import attention, band, check_both_passes

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU has these kernels"),
]

attend = jaxgrad.dot_product_attention


def operands(queries, keys, heads=2, groups=2, depth=20, width=None, dtype=jnp.float32, batch=1):
    shapes = (queries, heads, depth), (keys, groups, depth), (keys, groups, width or depth)
    return [noise((batch, *shape), dtype, seed) for seed, shape in enumerate(shapes)]


def masked(args, mask, **options):
    options = options or {"mask": mask}
    return partial(attend, **options), partial(attention, mask=mask), args


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=dtype_name)
@on_the_cpu
def test_values_and_gradients(run, dtype):
    def some(*sizes, **options):
        return operands(*sizes, dtype=dtype, **options)

    calls = [
        (attend, attention, some(70, 130, width=70, batch=2)),
        (attend, attention, some(1, 200, 4, 1)),
        (attend, attention, [*some(65, 97, batch=2), noise((1, 2, 65, 97), dtype)]),
        masked(some(520, 520, 1, 1, 8), band(520, 520, 520, 0), is_causal=True),
        masked(some(200, 300, 4, 2), band(200, 300, 30, 5), local_window_size=(30, 5)),
        masked(some(100, 100), noise((2, 100, 100)) > -1),
    ]
    # In half precision the result is rounded before its gradient reads it, as JAX's weights are.
    check_both_passes(run, "attention", calls, 16 if dtype == jnp.float32 else 2**16)


@on_the_cpu
def test_what_is_skipped_changes_no_result(run):
    """Rows that are wholly masked, or only by a bias, and NaNs behind a mask."""
    causal, early = band(200, 200, 200, 0), band(200, 200, 200, -70)
    calls = [
        masked(operands(200, 200), early),
        masked(operands(200, 200), early, local_window_size=(200, -70)),
    ]
    for i in range(3):
        args = operands(200, 200)
        args[i][0, 199 * (i > 0), 0, 3] = np.nan
        calls.append(masked(args, causal, is_causal=True))
    loud = operands(200, 200)
    loud[0][0, 5], loud[1][0, 150] = 16, 64  # Their product outweighs the bias.
    for args, mask, fill in ((operands(200, 200), early, -np.inf), (loud, causal, -2000)):
        bias = np.where(mask, 0, fill).astype(np.float32)
        calls.append((partial(attend, bias=bias), partial(attention, bias=bias), args))
    check_both_passes(run, "attention", calls, 256)


def test_all_of_its_options_are_jaxs():
    options = {
        "mask": noise((2, 1, 9, 11)) > -1,
        "scale": 0.3,
        "is_causal": True,
        "query_seq_lengths": np.int32([9, 4]),
        "key_value_seq_lengths": np.int32([5, 11]),
        "local_window_size": 4,
    }
    args = *operands(9, 11, 4, batch=2), noise((4, 9, 11))
    ours, jaxs = (with_vjp(partial(f, **options)) for f in (attend, jax.nn.dot_product_attention))
    assert_close(
        compiled("kernel", ours, args[0], *args)(args[0], *args), jax.jit(jaxs)(args[0], *args)
    )


def test_arguments_as_people_type_them():
    q, k, v = operands(5, 6)
    want = attend(q, k, v, scale=0.5, local_window_size=(1, 2), key_value_seq_lengths=np.int32([4]))
    options = {"local_window_size": [np.int8(1), 2], "key_value_seq_lengths": [4], "is_causal": 0}
    assert_close(attend(q[0], k[0], v[0], scale=np.float64(0.5), **options), want[0])
    assert_close(jax.jit(lambda scale: attend(q, k, v, scale=scale, **options))(0.5), want)
    assert not attend(q, k[:, :0], v[:, :0]).any()


@pytest.mark.parametrize("implementation", ["auto", "rewritten"])
def test_its_memory_is_linear_in_the_length(implementation):
    x = jax.ShapeDtypeStruct((1, 4096, 2, 16), jnp.float32)
    f = attend if implementation == "auto" else jax.nn.dot_product_attention
    program = jaxgrad.jit(with_vjp(partial(f, is_causal=True))).lower(x, x, x, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * x.size


Q, K, V = operands(5, 6, 4, 2, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": Q[0, 0]}, "query must have the shape"),
        ({"key": K[..., :3]}, r"key must have the shape \(1, any, any, 8\), got \(1, 6, 2, 3\)"),
        ({"value": V[:, :2]}, "value must have the shape"),
        ({"value": V.astype(jnp.bfloat16)}, "value must have query's dtype"),
        ({"query": Q[:, :, :3]}, "key's 2 heads must divide query's 3"),
        ({"bias": np.ones((6, 5))}, r"bias must broadcast to the shape \(1, 4, 5, 6\)"),
        ({"mask": np.ones((5, 6))}, "mask must be boolean"),
        ({"scale": np.ones(2)}, "scale must be a real number"),
        ({"is_causal": "yes"}, "is_causal must be True or False"),
        ({"query_seq_lengths": np.ones(1)}, r"query_seq_lengths must be integers of shape \(1,\)"),
        ({"local_window_size": (1, 2, 3)}, "local_window_size must have 1 or 2 entries"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=f"dot_product_attention: {message}"):
        attend(**{"query": Q, "key": K, "value": V} | changes)
