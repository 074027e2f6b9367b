"""All that jaxgrad takes from `jax._src`. Each function checks what it finds, and on a JAX
that it does not know, leaves programs to run as they would without it."""

import functools
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive


@functools.cache
def _warn_once(consequence: str) -> None:
    message = f"jaxgrad does not know jax {jax.__version__}, so {consequence}. Upgrade jaxgrad."
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _find(module: str, name: str, consequence: str) -> Any:
    try:
        return getattr(importlib.import_module(f"jax._src.{module}"), name)
    except (ImportError, AttributeError):
        _warn_once(consequence)
        return None


def being_lowered() -> tuple[ClosedJaxpr, JaxprEqn] | None:
    """The whole program and the equation, for the lowering rule that calls this.

    JAX shows a rule nothing of what reads its results, so they are taken from its callers' frames.
    """
    frame, eqn = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") != "jax._src.interpreters.mlir":
            continue
        if frame.f_code.co_name == "jaxpr_subcomp" and eqn is None:
            eqn = frame.f_locals.get("eqn")
        elif frame.f_code.co_name == "lower_jaxpr_to_module":
            program = frame.f_locals.get("jaxpr")
            if isinstance(program, ClosedJaxpr) and isinstance(eqn, JaxprEqn):
                return program, eqn
            break
    _warn_once("its ops cannot see their neighbours, and may be slower")
    return None


def arguments_being_lowered() -> tuple[Any, ...] | None:
    """The arrays of the call that `jit` is lowering a program for. `.lower()` has none."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "_pjit_call_impl_python":
            return frame.f_locals.get("args")
    return None


def lower_for_each_device(primitive: Primitive) -> None:
    """Has JAX show the primitive's lowering rule its devices, and lower it anew for others."""
    consequence = "one GPU that cannot run the kernels turns them off for all"
    primitives = _find("dispatch", "prim_requires_devices_during_lowering", consequence)
    if primitives is not None:
        primitives.add(primitive)


def check_for_nans(primitive: Primitive) -> None:
    """Has `checkify` check the primitive's results."""
    consequence = "checkify does not see the NaNs that its ops make"
    rules, rule = (_find("checkify", n, consequence) for n in ("error_checks", "nan_error_check"))
    if rules is not None and rule is not None:
        rules[primitive] = functools.partial(rule, primitive)


def before_lowering(
    rewrite: Callable[[ClosedJaxpr, tuple[str, ...] | None], ClosedJaxpr],
) -> Callable[[], None] | None:
    """Passes each program that `jit` lowers through `rewrite`, with the platforms asked for.

    Gives the function that undoes this, or None if it cannot be done.
    """
    name, consequence = "lower_sharding_computation", "enable() leaves programs as they are"
    original = _find("interpreters.pxla", name, consequence)
    if original is None:
        return None
    module, caller = (sys.modules.get(f"jax._src.{n}") for n in ("interpreters.pxla", "pjit"))
    parameters = list(inspect.signature(original).parameters)
    # It must be looked up in its module at each call, or replacing it would do nothing.
    reachable = getattr(caller, "pxla", None) is module and not hasattr(caller, name)
    if not reachable or parameters[0] != "closed_jaxpr" or "lowering_platforms" not in parameters:
        _warn_once(consequence)
        return None

    @functools.wraps(original)
    def lower(closed_jaxpr: ClosedJaxpr, *args: Any, **kwargs: Any) -> Any:
        return original(rewrite(closed_jaxpr, kwargs.get("lowering_platforms")), *args, **kwargs)

    setattr(module, name, lower)
    return lambda: setattr(module, name, original)
