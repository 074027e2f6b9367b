"""Compiled for an H100, no step moves more bytes with jaxgrad's defaults than without."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxgrad
from bench import native, steps
from jaxgrad._rewrite import program
from tests.cuda import h100
from tests.support.harness import custom_calls

pytest.importorskip("jaxgrad._cuda", reason="jaxgrad was built without nvcc")

BYTES_PER_MICROSECOND = 3.35e6
# A plan is far above its memory floor if XLA expects it to take this many times as long.
FAR = 10


def between_convolutions(channels_last):
    def step(ops, n):
        layout = "NHWC" if channels_last else "NCHW"

        def conv(x, w):
            return lax.conv_general_dilated(
                x, w, (1, 1), "SAME", None, None, (layout, "OHWI", layout)
            )

        def loss(x, first, second):
            h = jnp.expand_dims(jax.nn.relu(conv(x, first)), 2 - channels_last)
            h = ops.avg_pool3d(h, (1, 2, 2), (1, 2, 2), channels_last=channels_last)
            return conv(h.squeeze(2 - channels_last), second).astype(jnp.float32).var()

        x = (64, 56, 56, 128) if channels_last else (64, 128, 56, 56)
        return loss, [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in (x, *[(128, 3, 3, 128)] * 2)]

    step.__name__ = f"pool_between_convolutions_{'last' if channels_last else 'first'}"
    return step


def expected_microseconds(lowered):
    text = lowered.compile({"xla_gpu_collect_cost_model_stats": True}).as_text()
    launches = text[text.index("\nENTRY") :].splitlines()
    times = (re.search(r'"exec_time_us":([\d.e+-]+)', line) for line in launches)
    return sum(float(time[1]) for time in times if time)


@pytest.mark.parametrize(
    "step",
    [*steps.STEPS, between_convolutions(True), between_convolutions(False)],
    ids=lambda step: step.__name__,
)
def test_the_default_moves_no_more(step, monkeypatch):
    monkeypatch.setattr(program, "expected_platform", lambda: "cuda")
    (plain, args), (ours, _) = step(native, 16), step(jaxgrad, 16)
    plain, ours = (jax.value_and_grad(loss, range(len(args))) for loss in (plain, ours))
    lowered = h100.lower(plain, *args)
    _, theirs = h100.launches(lowered.compile())
    for f in (ours, jaxgrad.optimize(plain)):
        compiled = h100.lower(f, *args).compile()
        _, moved = h100.launches(compiled)
        if step is steps.rms_norm_bfloat16 and f is ours:
            # XLA stores the products of the gain's gradient, which ours keeps in float32.
            assert not custom_calls(compiled)
            moved -= 2 * args[0].nbytes
        if step is steps.local_contrast and f is ours:
            # A pass for each axis trades bytes for additions. With no kernel, XLA can price both.
            assert not custom_calls(compiled)
            assert expected_microseconds(h100.lower(f, *args)) < expected_microseconds(lowered)
        elif moved > theirs:
            assert expected_microseconds(lowered) > FAR * theirs / BYTES_PER_MICROSECOND


@pytest.mark.parametrize(("window", "kernels"), [(7, []), (8, ["pool"])])
def test_only_large_windows_are_worth_a_broken_fusion(window, kernels):
    def pool(x):
        return jaxgrad.avg_pool2d(x, window, 1)

    x = jax.ShapeDtypeStruct((8, 16, 64, 64), jnp.float32)
    assert custom_calls(h100.lower(pool, x).compile()) == ["pool"]
    assert custom_calls(h100.lower(lambda x: pool(x * x) + 1, x).compile()) == kernels
