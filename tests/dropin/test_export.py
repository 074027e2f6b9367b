"""`jax.export`, the persistent compilation cache, and programs stored by an earlier release."""

import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxgrad
from tests.support import oracle, processes
from tests.support.catalogue import CASES, assert_close, each_case, evaluated, gradient, real
from tests.support.harness import noise, with_vjp

pytestmark = pytest.mark.usefixtures("quick_compiles")

PLATFORMS = ["cpu", "cuda", "tpu"]
# The line that docs/compatibility.md gives.
ALLOWED = [export.DisabledSafetyCheck.custom_call(t) for t in jaxgrad.primitives.KERNEL_TARGETS]


def exported(f, *args, implementation="auto", **options):
    with jaxgrad.default_implementation(implementation):
        return export.export(jax.jit(lambda *args: f(*args)), **options)(*args)


def symbolic(shape, dtype=jnp.float32, constraints=()):
    return jax.ShapeDtypeStruct(export.symbolic_shape(shape, constraints=constraints), dtype)


def targets(artifact):
    return set(re.findall(r"custom_call @(jaxgrad_\w+)", artifact.mlir_module()))


def value_and_gradient(f):
    return lambda *args: (f(*args), gradient(f)(*args))


# ---- Portable by default


@each_case
def test_an_export_is_portable_with_a_symbolic_batch_and_its_vjp(case):
    (n,) = export.symbolic_shape("n")
    types = [
        jax.ShapeDtypeStruct((n, *x.shape[1:]), x.dtype) if len(x) == 4 else x for x in case.args
    ]
    with jaxgrad.default_implementation("auto"):  # The VJP is traced when it is serialized.
        stored = exported(case.ours, *types, platforms=PLATFORMS).serialize(vjp_order=1)
    artifact = export.deserialize(stored)
    assert targets(artifact) == targets(artifact.vjp()) == set()
    got, want = (evaluated(value_and_gradient(f), *case.args) for f in (artifact.call, case.plain))
    assert_close(got, want)


def test_static_shapes_are_portable_too():
    case = CASES["flip"]  # Which otherwise always takes its kernel on the CPU.
    assert targets(exported(gradient(case.ours), *case.args, platforms=["cpu"])) == set()


def pooled_by(matrix):
    return lambda x: x @ matrix(x.shape[-1]).T.astype(np.float32)


# For x of shape (2, n), each op with the same in plain jnp.
ALONG_A_SYMBOLIC_AXIS = {
    "tile": (lambda x: jaxgrad.tile(x, 2), lambda x: jnp.tile(x, 2)),
    "tile by a dimension": (
        lambda x: jaxgrad.tile(x, (x.shape[1], 1)),
        lambda x: jnp.tile(x, (x.shape[1], 1)),
    ),
    "repeat": (lambda x: jaxgrad.repeat(x, 2), lambda x: jnp.repeat(x, 2)),
    "repeat by a dimension": (
        lambda x: jaxgrad.repeat(x, x.shape[1], 0),
        lambda x: jnp.repeat(x, x.shape[1], 0),
    ),
    "ragged repeat": (
        lambda x: jaxgrad.repeat(x, jnp.arange(x.shape[1]) % 3, 1, total_repeat_length=x.shape[1]),
        lambda x: jnp.repeat(x, jnp.arange(x.shape[1]) % 3, 1, total_repeat_length=x.shape[1]),
    ),
    "flip": (jaxgrad.flip, jnp.flip),
    "multiply by a dimension": (
        lambda x: jaxgrad.multiply(x, x.shape[1]),
        lambda x: x * x.shape[1],
    ),
    "ceil_mode": (
        lambda x: jaxgrad.avg_pool1d(x, 3, 2, 1, True, False),
        pooled_by(lambda n: oracle.sliding_matrix(n, 3, 2, 1, 1, True, False)[0]),
    ),
    "SAME": (
        lambda x: jaxgrad.avg_pool1d(x, 3, 2, "SAME"),
        pooled_by(lambda n: oracle.sliding_matrix(n, 3, 2, n % 2, 1)[0]),
    ),
    "a window of the whole axis": (
        lambda x: jaxgrad.avg_pool1d(x, x.shape[1]),
        lambda x: x.mean(1, keepdims=True),
    ),
    "adaptive pooling": (
        lambda x: jaxgrad.adaptive_avg_pool1d(x, 3),
        pooled_by(lambda n: oracle.adaptive_matrix(n, 3)),
    ),
    "max pooling": (
        lambda x: jaxgrad.max_pool1d(x, 2, 1),
        lambda x: jnp.maximum(x[:, :-1], x[:, 1:]),
    ),
    "global pooling": (
        lambda x: jaxgrad.adaptive_avg_pool1d(x, 1),
        lambda x: x.mean(1, keepdims=True),
    ),
    "hermitian_complete": (
        lambda x: jaxgrad.hermitian_complete(x, 2 * x.shape[1] - 1, 1),
        lambda x: jnp.concatenate([x, x[:, :0:-1]], 1),
    ),
}


@pytest.mark.parametrize("name", ALONG_A_SYMBOLIC_AXIS)
def test_an_op_works_along_a_symbolic_axis(name):
    def with_pullback(f):
        return lambda x: (y := f(x), jax.vjp(f, x)[1](y))

    ours, plain = map(with_pullback, ALONG_A_SYMBOLIC_AXIS[name])
    artifact = exported(ours, symbolic("2, n", constraints=["n >= 3"]))
    x = real(2, 7)
    assert_close(evaluated(artifact.call, x), evaluated(plain, x))


def test_a_sharded_export_is_portable():
    case, kinds = CASES["multiply"], (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), kinds, devices=jax.devices("cpu"))):
        args = jax.device_put(case.args[0], jax.P("d")), jnp.asarray(case.args[1])
        artifact = exported(gradient(case.ours), *args, platforms=["cpu"])
        got = artifact.call(*args)
    assert targets(artifact) == set()
    assert_close(got, evaluated(gradient(case.plain), *case.args))


def every_op(which):
    return lambda operands: [getattr(c, which)(*operands[name]) for name, c in CASES.items()]


def test_an_export_runs_in_a_process_without_jaxgrad(tmp_path):
    operands = {name: case.args for name, case in CASES.items()}
    artifact = exported(every_op("ours"), operands, platforms=PLATFORMS)
    (tmp_path / "in").write_bytes(pickle.dumps((artifact.serialize(), operands)))
    code = """
        import pathlib, pickle, sys
        sys.modules["jaxgrad"] = None
        import jax

        stored, operands = pickle.loads(pathlib.Path("in").read_bytes())
        results = jax.export.deserialize(stored).call(operands)
        pathlib.Path("out").write_bytes(pickle.dumps(jax.device_get(results)))
    """
    processes.run(code, cwd=tmp_path)
    got = pickle.loads((tmp_path / "out").read_bytes())
    assert_close(got, evaluated(every_op("plain"), operands))


# ---- With kernels


def test_kernels_are_exported_only_once_their_targets_are_allowed():
    case = CASES["avg_pool3d"]
    options = {"implementation": "kernel", "platforms": ["cpu"]}
    with pytest.raises(ValueError, match="jaxgrad_pool_v1"):
        exported(case.ours, *case.args, **options)
    stored = exported(case.ours, *case.args, disabled_checks=ALLOWED, **options).serialize(1)
    artifact = export.deserialize(stored)
    assert (targets(artifact), targets(artifact.vjp())) == (
        {"jaxgrad_pool_v1"},
        {"jaxgrad_pool_grad_v1"},
    )
    args = jax.device_put(case.args, jax.devices("cpu")[0])
    got, want = (evaluated(value_and_gradient(f), *args) for f in (artifact.call, case.plain))
    assert_close(got, want)


def test_kernels_refuse_symbolic_shapes():
    with pytest.raises(ValueError, match="kernels need static shapes"):
        exported(jaxgrad.flip, symbolic("n"), implementation="kernel", disabled_checks=ALLOWED)


def test_a_second_process_finds_the_kernels_in_the_persistent_cache(tmp_path):
    code = """
        import jax, jaxgrad, numpy as np

        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        f = jax.jit(jax.grad(lambda x: jaxgrad.avg_pool1d(jaxgrad.tile(x, 2), 4).sum()))
        program = f.lower(x := np.ones((1, 2), np.float32)).compile()
        hits = events.count("/jax/compilation_cache/cache_hits")
        print(hits, "jaxgrad_pool_grad" in program.as_text(), program(x).tolist())
    """
    variables = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAXGRAD_IMPLEMENTATION": "kernel",
    }
    outputs = [processes.run(code, **variables) for _ in range(2)]
    assert outputs == [f"{hits} True [[0.5, 0.5]]\n" for hits in (0, 1)]


# ---- Stored programs
#
# Users keep exports and caches, so a target's name, attributes and scratch are frozen once it is
# released. Never regenerate a file in stored/. For a new target, add a case below and write its
# file with `python -m tests.dropin.test_export` on the oldest supported JAX.

STORED = {
    "tile_v1": "tile",
    "ragged_repeat_v1": "ragged repeat",
    "flip_v1": "flip",
    "mul_conj_v1": "mul_conj",
    "avg_pool3d_v1": "avg_pool3d",
    "adaptive_avg_pool_v1": "adaptive pooling",
    "hermitian_complete_v1": "hermitian_complete",
    "max_pool2d_v1": "max_pool2d",
    "conv_v1": "depthwise convolution",
    "conv_v2": "depthwise convolution",
    "segment_sum_v1": "segment_sum",
    "messages_v1": "messages",
    "interpolate_v1": "interpolate",
    "attention_v1": "attention",
    "layer_norm_v1": "layer_norm",
    "cross_entropy_v1": "cross-entropy",
}


def path_of(name):
    return Path(__file__).with_name("stored") / f"{name}.jaxexport"


def with_cotangent(case):
    result = jax.eval_shape(case.plain, *case.args)
    return noise(result.shape, result.dtype, 3), *case.args


@pytest.mark.parametrize("name", STORED)
def test_a_stored_program_still_runs(name):
    case, artifact = CASES[STORED[name]], export.deserialize(bytearray(path_of(name).read_bytes()))
    assert targets(artifact) == {
        f"jaxgrad_{kernel}_{name[-2:]}" for kernel in (case.forward, case.backward)
    }
    args = jax.device_put(with_cotangent(case), jax.devices("cpu")[0])
    assert_close(artifact.call(*args), evaluated(with_vjp(case.plain), *args))


# Only the rewrite calls this one.
DENSE_LAYER = (lambda x, w, b: jax.nn.relu(x @ w.T + b)), (real(40, 50), real(60, 50), real(60))


def test_a_stored_product_still_runs():
    (f, args), stored = DENSE_LAYER, bytearray(path_of("product_v1").read_bytes())
    args = jax.device_put(args, jax.devices("cpu")[0])
    assert_close(export.deserialize(stored).call(*args), evaluated(f, *args))


def test_every_target_has_a_stored_program():
    paths = map(path_of, (*STORED, "product_v1"))
    artifacts = (export.deserialize(bytearray(path.read_bytes())) for path in paths)
    assert set().union(*map(targets, artifacts)) == set(jaxgrad.primitives.KERNEL_TARGETS)


def store_missing_programs():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps file names out.
    cases = {name: CASES[key] for name, key in STORED.items()}
    programs = {name: (with_vjp(case.ours), with_cotangent(case)) for name, case in cases.items()}
    programs["product_v1"] = jaxgrad.jit(DENSE_LAYER[0]), DENSE_LAYER[1]
    for name, (f, args) in programs.items():
        if not path_of(name).exists():
            options = {"implementation": "kernel", "platforms": ["cpu"], "disabled_checks": ALLOWED}
            path_of(name).write_bytes(exported(f, *args, **options).serialize())


if __name__ == "__main__":
    store_missing_programs()
