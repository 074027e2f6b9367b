"""Convolutions to test, with their oracle."""

import itertools

import jax.numpy as jnp
import numpy as np

import jaxgrad
from tests.support.harness import assert_rounded, noise, wide, with_vjp

CALLS = ["conv", "conv", "conv_filter_grad"]


class Conv:
    """A convolution, on arrays that have their channels last."""

    def __init__(
        self,
        batch,
        sizes,
        taps,
        groups,
        inputs=1,
        outputs=1,
        *,
        stride=1,
        dilation=1,
        spacing=1,
        pad=None,
    ):
        rank = len(sizes)
        self.taps, self.strides, self.dilations, self.spacings = (
            np.broadcast_to(n, rank).tolist() for n in (taps, stride, dilation, spacing)
        )
        self.pads = pad or [(k // 2, (k - 1) // 2) for k in self.taps]
        self.groups = groups
        self.x_shape = (batch, *sizes, groups * inputs)
        self.w_shape = (*self.taps, inputs, groups * outputs)
        self.counts = [
            (low + (n - 1) * e + high - (k - 1) * d) // s + 1
            for n, k, s, d, e, (low, high) in zip(
                sizes,
                self.taps,
                self.strides,
                self.dilations,
                self.spacings,
                self.pads,
                strict=True,
            )
        ]
        self.y_shape = (batch, *self.counts, groups * outputs)

    def exact(self, dy, x, w):
        """y and both gradients, a tap at a time. Padding is never multiplied."""
        dy, x, w = (a.reshape(*a.shape[:-1], self.groups, -1) for a in (dy, x, w))
        is_wide = x.shape[-1] * dy.shape[-1] > 800
        y, dx, dw = map(np.zeros_like, (dy, x, w))
        for tap in itertools.product(*map(range, self.taps)):
            outputs, elements = [], []
            for i, k in enumerate(tap):
                o = np.arange(self.counts[i])
                at, rest = divmod(
                    o * self.strides[i] + k * self.dilations[i] - self.pads[i][0], self.spacings[i]
                )
                inside = (rest == 0) & (at >= 0) & (at < x.shape[i + 1])
                outputs.append(o[inside])
                elements.append(at[inside])
            written, read = ((slice(None), *np.ix_(*lists)) for lists in (outputs, elements))
            y[written] += np.einsum("...gi,igo->...go", x[read], w[tap], optimize=is_wide)
            dx[read] += np.einsum("...go,igo->...gi", dy[written], w[tap], optimize=is_wide)
            pair = (a.reshape(-1, *a.shape[-2:]) for a in (x[read], dy[written]))
            dw[tap] = np.einsum("ngi,ngo->igo", *pair, optimize=is_wide)
        return y.reshape(self.y_shape), dx.reshape(self.x_shape), dw.reshape(self.w_shape)

    def function(self, channels_last, library=jaxgrad, precision=None):
        axes = "DHW"[-len(self.taps) :]
        numbers = (f"N{axes}C", f"{axes}IO", f"N{axes}C") if channels_last else None

        def f(x, w):
            if not channels_last:
                x, w = jnp.moveaxis(x, -1, 1), jnp.moveaxis(w, (-1, -2), (0, 1))
            y = library.conv_general_dilated(
                x,
                w,
                self.strides,
                self.pads,
                self.spacings,
                self.dilations,
                numbers,
                self.groups,
                precision=precision,
            )
            return y if channels_last else jnp.moveaxis(y, 1, -1)

        return f

    def arrays(self, dtype):
        return [
            noise(shape, dtype, i)
            for i, shape in enumerate((self.y_shape, self.x_shape, self.w_shape))
        ]

    def check(self, run, channels_last, dtype=jnp.float32, precision=None):
        arrays = self.arrays(dtype)
        exact = self.exact(*map(wide, arrays))
        magnitudes = self.exact(*(np.abs(wide(a)) for a in arrays))
        for results in run(
            with_vjp(self.function(channels_last, precision=precision)), *arrays, calls=CALLS
        ):
            for got, want, magnitude in zip(results, exact, magnitudes, strict=True):
                assert_rounded(got, want, magnitude, dtype)
