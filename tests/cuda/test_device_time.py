"""The benchmark's GPU clock, as far as it can be tried on a CPU. No test here depends on speed."""

import jax
import jax.numpy as jnp
import pytest

from bench import device_time
from jaxgrad._explain import profile as profiling

PROFILE = """
planes {
  name: "/device:GPU:0"
  lines { name: "Stream #13(Compute)" events { duration_ps: 2000 } events { duration_ps: 5000 } }
  lines { name: "Stream #14(MemcpyD2D)" events { duration_ps: 1000 } }
  lines { name: "XLA Ops" events { duration_ps: 8000 } }
}
planes { name: "/host:CPU" lines { name: "Stream of the host" events { duration_ps: 9000 } } }
"""


def test_only_the_gpus_streams_count():
    profile = jax.profiler.ProfileData.from_text_proto(PROFILE)
    assert device_time.busy_seconds(profile) == pytest.approx(8e-9)
    with pytest.raises(SystemExit, match="CUPTI"):
        device_time.busy_seconds(profile, plane="/device:TPU")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_real_profile_can_be_read():
    x = jnp.ones(1000)
    profile = profiling.of_calls(lambda: jnp.sin(x).block_until_ready(), 5, host_level=2)
    assert device_time.busy_seconds(profile, "/host:CPU", "") > 0
