"""The sums and the activation that a kernel applies to its result before it stores it."""

import functools
from dataclasses import dataclass
from typing import Literal

import jax
from jax import lax

# "max" is a maximum with zero, which differs from `jax.nn.relu` in its derivative at zero.
Activation = Literal["relu", "max", "silu"]


@dataclass(frozen=True)
class Epilogue:
    """What follows an op, in this order. The bias and the residual are further operands."""

    bias: bool = False
    residual: bool = False
    activation: Activation | None = None

    def __bool__(self) -> bool:
        return self.bias or self.residual or bool(self.activation)

    def __call__(self, y: jax.Array, *addends: jax.Array) -> jax.Array:
        y = functools.reduce(lax.add, addends, y)
        if self.activation == "max":
            return lax.max(y, y.dtype.type(0))
        return getattr(jax.nn, self.activation)(y) if self.activation else y


NO_EPILOGUE = Epilogue()
