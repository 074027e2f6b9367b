"""The kernel of matrix products, which only the rewrite calls."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgrad._base.config import resolve
from jaxgrad.ops.epilogue import Epilogue
from jaxgrad.ops.primitive import bind
from jaxgrad.ops.product import Product, product_p
from tests.support.harness import assert_rounded, dtype_name, kernels_only, noise, wide

pytestmark = [
    pytest.mark.usefixtures("quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU has this kernel"),
    kernels_only,
]

# Batch, rows, terms, columns.
SHAPES = {
    "one row": (1, 1, 2100, 1030),
    "a few rows": (2, 3, 37, 70),
    "a recurrent step": (1, 24, 160, 640),
    "a tall gradient": (1, 50, 5001, 45),
    "several tiles": (2, 200, 201, 390),
    "a few columns": (1, 300, 33, 2),
}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16], ids=dtype_name)
def test_each_way_of_storing_its_operands(run, name, dtype):
    batch, rows, terms, columns = SHAPES[name]
    a, b = noise((batch, rows, terms), dtype), noise((batch, terms, columns), dtype, 1)
    addends = noise((1, 1, columns), dtype), noise((batch, rows, columns), dtype, 2)
    ways = list(itertools.product((False, True), repeat=2))
    operands = [
        [x.mT if turned else x for x, turned in zip((a, b), way, strict=True)] for way in ways
    ]

    def products(operands, addends):
        spec = Product(ways[0], np.dtype(dtype), Epilogue(True, True, "relu"))
        fused = bind(product_p, spec, resolve(None), *operands[0], *addends)
        specs = (Product(way, np.dtype(dtype)) for way in ways)
        return fused, *(
            bind(product_p, s, resolve(None), *x) for s, x in zip(specs, operands, strict=True)
        )

    exact, magnitude = wide(a) @ wide(b), np.abs(wide(a)) @ np.abs(wide(b))
    for fused, *plain in run(products, operands, addends, calls=["product"] * 5):
        rectified = np.maximum(exact + sum(map(wide, addends)), 0)
        assert_rounded(fused, rectified, magnitude + sum(abs(wide(x)) for x in addends), dtype)
        for got in plain:
            assert_rounded(got, exact, magnitude, dtype)
