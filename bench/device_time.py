"""Time on a GPU: how long a call's kernels and copies take, without the host's share."""

from collections.abc import Callable
from typing import Any

from jaxgrad._explain import profile as profiling

# The profiler's own start and stop take far longer than this many calls.
CALLS = 5


def busy_seconds(profile: Any, plane: str = "/device:GPU", line: str = "Stream") -> float:
    """The total duration of a profile's events, on the planes and lines with these prefixes."""
    durations = [
        event.duration_ns
        for device in profile.planes
        if device.name.startswith(plane)
        for stream in device.lines
        if stream.name.startswith(line)
        for event in stream.events
    ]
    if not durations:
        raise SystemExit(
            "JAX's profiler saw nothing run on the device. It needs CUPTI, which "
            "`pip install 'jax[cuda13]'` brings, and no other profiler attached."
        )
    return sum(durations) * 1e-9


def of_jax(call: Callable[[], Any]) -> float:
    return busy_seconds(profiling.of_calls(call, CALLS)) / CALLS


def of_torch(torch: Any, call: Callable[[], Any], device: str = "CUDA") -> float:
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device)]) as p:
        for _ in range(CALLS):
            call()
    wanted = getattr(torch.autograd.DeviceType, device)
    spans = [event.time_range.elapsed_us() for event in p.events() if event.device_type == wanted]
    if not spans:
        raise SystemExit(
            "PyTorch's profiler saw nothing run on the device. Leave it out with --against."
        )
    return sum(spans) * 1e-6 / CALLS
