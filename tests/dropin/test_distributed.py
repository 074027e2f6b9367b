"""Two processes take a data-parallel training step. Run as a module, this is one of them."""

import socket
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxgrad
from tests.optimize.checks import assert_equivalent
from tests.support import processes
from tests.support.catalogue import assert_close
from tests.support.harness import custom_calls, noise

KERNELS = ["expand", "multiply", "multiply_grad", "pool", "pool_grad", "ragged_expand"]
KERNELS += ["reduce", "reverse", "segment_sum"]
WEIGHTS, BATCH = noise((2, 1, 4)), noise((4, 2, 6, 8))


def step(weights, batch):
    def loss(weights):
        x = jaxgrad.multiply(batch, jaxgrad.tile(weights, 2))
        x = jaxgrad.flip(jaxgrad.avg_pool2d(x, 3, 2, 1), -1)
        return jnp.mean(jnp.sin(jaxgrad.repeat(x, np.array([2, 0, 1]), axis=2) + 1))

    return weights - jax.grad(loss)(weights)


def take_part(address, index, path):
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=processes.TIMEOUT_S,
        heartbeat_timeout_seconds=processes.TIMEOUT_S,
    )
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))
    sharding = jax.NamedSharding(mesh, jax.P("d"))
    batch = jax.make_array_from_process_local_data(sharding, np.split(BATCH, 2)[index])
    with jax.set_mesh(mesh), jaxgrad.default_implementation("kernel"):
        program = jax.jit(step).lower(WEIGHTS, batch).compile()
        assert not batch.is_fully_addressable
        assert sorted(set(custom_calls(program))) == KERNELS
        assert "all-gather" not in program.as_text()
        np.save(path, program(WEIGHTS, batch))
    check_the_default()
    jax.distributed.shutdown()


def check_the_default():
    """Plain JAX under `enable()`, with automatic partitioning."""

    def loss(x):
        return jnp.sin(
            jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 1, 3, 3), (1,) * 4, "SAME")
        ).sum()

    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    batch = jax.make_array_from_callback(
        BATCH.shape, jax.NamedSharding(mesh, jax.P("d")), BATCH.__getitem__
    )
    want = jax.jit(jax.grad(loss))(batch)
    with jaxgrad.enable():
        program = jax.jit(jax.grad(loss)).lower(batch).compile()
    assert sorted(custom_calls(program)) == ["pool", "pool_grad"]
    assert "all-gather" not in program.as_text()
    assert_equivalent(*(np.asarray(x.addressable_data(0)) for x in (program(batch), want)))


def test_two_processes_take_the_step_that_one_does(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = f"127.0.0.1:{placeholder.getsockname()[1]}"
    paths = [tmp_path / f"{index}.npy" for index in range(2)]
    workers = [
        processes.start("-m", __name__, address, index, path, JAX_NUM_CPU_DEVICES="1")
        for index, path in enumerate(paths)
    ]
    try:
        for worker in workers:
            processes.output_of(worker)
    finally:
        for worker in workers:
            worker.kill()

    with jaxgrad.default_implementation("xla"):
        want = jax.jit(step)(WEIGHTS, BATCH)
    assert np.abs(want - WEIGHTS).max() > 1e-3
    for path in paths:
        assert_close(np.load(path), want)


if __name__ == "__main__":
    take_part(sys.argv[1], int(sys.argv[2]), sys.argv[3])
