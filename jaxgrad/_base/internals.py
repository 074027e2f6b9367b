"""All that jaxgrad takes from `jax._src`. Each function checks what it finds, and on a JAX
that it does not know, leaves programs to run as they would without it."""

import contextlib
import functools
import importlib
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, take_current_trace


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


class Lowering(NamedTuple):
    program: ClosedJaxpr
    eqn: JaxprEqn
    shardings: tuple[Any, Any]  # Of the program's arguments and of its results.


def being_lowered() -> Lowering | None:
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
                shardings = map(frame.f_locals.get, ("arg_shardings", "result_shardings"))
                return Lowering(program, eqn, tuple(shardings))  # type: ignore[arg-type]
            break
    _warn_once("its ops cannot see their neighbours, and may be slower")
    return None


@contextlib.contextmanager
def around_calls(
    watches: Callable[[ClosedJaxpr], bool],
    around: Callable[[ClosedJaxpr, tuple[Any, ...], Callable[[], Any]], None],
) -> Iterator[None]:
    """Has `around` make each call of a jitted program that it `watches`.

    It gets the program, the arguments, and a function that makes the call and gives its results.
    """
    from unittest import mock  # Slow to import.

    name = "_pjit_call_impl_python"
    original = _find("pjit", name, "--explain cannot time the script's functions")

    def call(*args: Any, **params: Any) -> Any:
        if not watches(params["jaxpr"]):
            return original(*args, **params)
        given: list[Any] = []

        def make() -> Any:
            given.extend(original(*args, **params))
            return given[0]

        around(params["jaxpr"], args, make)
        # With the executable, JAX would make the next calls from C++, where we cannot see them.
        return given[0], None, *given[2:]

    patch = mock.patch(f"jax._src.pjit.{name}", call) if original else contextlib.nullcontext()
    with patch:
        yield


def platforms_of(ctx: Any) -> tuple[str, ...]:
    """Those that a lowering rule's equation will run on, which `compute_on` may have changed."""
    find = _find("interpreters.mlir", "_platforms_for_eqn", "its ops fail under compute_on")
    return find(ctx) if find else ctx.platforms or ctx.module_context.platforms


def tracking_varying_axes() -> contextlib.AbstractContextManager[Any]:
    """JAX's ops keep the manual axes in a type only under this, which `shard_map` sets."""
    setting = _find("config", "_check_vma", "it rewrites less inside shard_map")
    return setting(True) if setting is not None else contextlib.nullcontext()


def is_staging() -> bool:
    """Whether a primitive that is bound now goes into a jaxpr as it is, with no transformation."""
    consequence = "a rewritten op cannot fall back on the program's own"
    staging = _find("interpreters.partial_eval", "DynamicJaxprTrace", consequence)
    with take_current_trace() as trace:
        return type(trace) is staging


def backends_have_started() -> bool:
    """Asking JAX for a device would start them, after which their settings cannot change."""
    started = _find("xla_bridge", "backends_are_initialized", "enable() keeps no memory")
    return bool(started and started())


def lower_for_each_device(primitive: Primitive) -> None:
    """Has JAX show the primitive's lowering rule its devices, and lower it anew for others."""
    consequence = "one GPU that cannot run the kernels turns them off for all"
    primitives = _find("dispatch", "prim_requires_devices_during_lowering", consequence)
    if primitives is not None:
        primitives.add(primitive)


def check_for_nans(primitive: Primitive, only_selects: Callable[[Any], bool]) -> None:
    """Has `checkify` check the primitive's results, except for a spec that only passes NaNs on."""
    consequence = "checkify does not see the NaNs that its ops make"
    names = "error_checks", "nan_error_check", "default_checkify_rule"
    rules, checked, unchecked = (_find("checkify", name, consequence) for name in names)

    def rule(*args: Any, **params: Any) -> Any:
        return (unchecked if only_selects(params["spec"]) else checked)(primitive, *args, **params)

    if None not in (rules, checked, unchecked):
        rules[primitive] = rule


def check_as(primitive: Primitive, stand_in: Callable[..., tuple[JaxprEqn, Any]]) -> None:
    """Has `checkify` check an identity as the equation and operands that `stand_in` gives."""
    rules = _find("checkify", "error_checks", "checkify does not see the ids of its ops")

    def rule(*args: Any, **params: Any) -> Any:
        *context, x = args
        eqn, operands = stand_in(x, **params)
        return rules[eqn.primitive](*context, *operands, **eqn.params)[0], x

    if rules is not None:
        rules[primitive] = rule


def check_as_call(primitive: Primitive, stand_in: Callable[..., Callable[..., Any]]) -> None:
    """Has `checkify` run, in its place, the function that `stand_in` gives for its parameters."""
    rules = _find("checkify", "error_checks", "checkify does not see what was rewritten")

    def rule(*args: Any, ours: ClosedJaxpr, **params: Any) -> Any:
        f = stand_in(**params)
        [eqn] = jax.make_jaxpr(jax.jit(lambda *xs: f(*xs)))(*ours.in_avals).eqns
        return rules[eqn.primitive](*args, **eqn.params)

    if rules is not None:
        rules[primitive] = rule


# From a program and the platforms asked for, if any, to the program that is lowered.
Pass: TypeAlias = Callable[[ClosedJaxpr, tuple[str, ...] | None], ClosedJaxpr]


class _Hook:
    """The one wrapper around JAX's lowering. Passes may come and go in any order."""

    _NAME = "lower_sharding_computation"

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._passes: tuple[Pass, ...] = ()
        self._wrapper: Any = None

    def add(self, own: Pass, first: bool = False) -> bool:
        """Shows it each program that `jit` lowers. Gives whether that could be done."""
        with self._lock:
            if not self._passes and not self._install():
                return False
            self._passes = (own, *self._passes) if first else (*self._passes, own)
            return True

    def remove(self, own: Pass) -> None:
        with self._lock:
            self._passes = tuple(other for other in self._passes if other is not own)
            if not self._passes:
                module, wrapper = sys.modules["jax._src.interpreters.pxla"], self._wrapper
                self._wrapper = None
                # If another library has wrapped ours since, it stays there and does nothing.
                if getattr(module, self._NAME) is wrapper:
                    setattr(module, self._NAME, wrapper.__wrapped__)

    def _install(self) -> bool:
        name, consequence = self._NAME, "enable() leaves programs as they are"
        original = _find("interpreters.pxla", name, consequence)
        if original is None:
            return False
        module, caller = (sys.modules.get(f"jax._src.{n}") for n in ("interpreters.pxla", "pjit"))
        taken = list(inspect.signature(original).parameters)
        # It must be looked up in its module at each call, or replacing it would do nothing.
        reachable = getattr(caller, "pxla", None) is module and not hasattr(caller, name)
        if not reachable or taken[0] != "closed_jaxpr" or "lowering_platforms" not in taken:
            _warn_once(consequence)
            return False

        @functools.wraps(original)
        def lower(closed_jaxpr: ClosedJaxpr, *args: Any, **kwargs: Any) -> Any:
            for own in self._passes if self._wrapper is lower else ():
                closed_jaxpr = own(closed_jaxpr, kwargs.get("lowering_platforms"))
            return original(closed_jaxpr, *args, **kwargs)

        self._wrapper = lower
        setattr(module, name, lower)
        return True


before_lowering = _Hook()
