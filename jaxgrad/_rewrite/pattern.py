"""A pattern is the JAX code that it finds. This traces that, and its VJP, into templates."""

import contextlib
import enum
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxgrad._base.tracing import without_dead_code
from jaxgrad._rewrite.canonical import Graph, Node, without_units
from jaxgrad._rewrite.inline import Level
from jaxgrad.ops.primitive import bind


class Phase(enum.IntEnum):
    """Where several patterns fit one equation, the earliest that pays is taken."""

    FUSED = enum.auto()  # It does the work of several ops, and builds nothing between them.
    SPECIAL = enum.auto()  # It knows more about its operands than a general one does.
    GENERAL = enum.auto()
    PLAIN = enum.auto()  # One equation, which is often a part of another pattern.


class Miss(NamedTuple):
    """Why some equations are left alone, and what a user can do about it."""

    reason: str
    hint: str | None = None


# A spec, and then each input's shape unless they are all as the program reads them.
Guess: TypeAlias = tuple[Any, ...] | Miss | None


class Example(NamedTuple):
    """One spelling of a pattern. Only the order of its equations counts, and no size or axis."""

    spec: Any
    inputs: Sequence[Any]  # For each, a shape in float32, or a shape and a dtype.
    wrt: int | None = None  # If it is the gradient that is to be found, of which input.


@dataclass(frozen=True, eq=False)
class Pattern:
    """`read` makes a guess from a loose match, and refuses only what our op cannot do.

    A wrong guess does no harm: the reference is traced with it, and must then equal the program.
    """

    read: Callable[[Any], Guess]
    reference: Callable[..., jax.Array]  # Of the spec and the inputs.
    ours: Callable[..., jax.Array]  # Of the spec, the policy and the inputs.
    examples: Sequence[Example]
    # A program without any of these primitives is not searched. For those that `explain` should
    # mention even where nothing fits, this has the name of our op.
    needs: Mapping[str, str | None]
    phase: Phase = Phase.GENERAL
    shares: Collection[str] = ()  # Intermediates that others may read too.
    ignores: Collection[str] = ()  # Parameters that make no difference to it.
    constants: Collection[int] = ()  # The inputs whose values are in the spec. Ours has the rest.
    together: tuple[int, ...] = ()  # The inputs whose gradients are found as one.
    # Whether the default rules could take it at this root. It only saves the time to trace it.
    may_pay: Callable[[Node], bool] = lambda root: True
    # What to say if the program differs in this parameter, or has this primitive or a "constant".
    misses: Mapping[str, Miss] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.read.__name__


PATTERNS: list[Pattern] = []


def pattern(
    reference: Callable[..., jax.Array],
    ours: Callable[..., jax.Array] | Primitive,
    examples: Sequence[Example],
    **options: Any,
) -> Callable[[Callable[..., Any]], Pattern]:
    """Makes a pattern of the function that reads it, and has the rewrite look for that."""

    def register(read: Callable[..., Any]) -> Pattern:
        f = applying(ours) if isinstance(ours, Primitive) else ours
        PATTERNS.append(Pattern(read, reference, f, examples, **options))
        return PATTERNS[-1]

    return register


@functools.cache
def applying(primitive: Primitive) -> Callable[..., Any]:
    return functools.partial(bind, primitive)


def both_passes(spec: Any, *inputs: Any) -> list[Example]:
    """The gradient comes first, since it wins where the two look alike."""
    return [Example(spec, inputs, 0), Example(spec, inputs)]


def pullback(f: Callable[..., Any], wrt: Sequence[int], inputs: Sequence[Any]) -> tuple[Any, Any]:
    return jax.vjp(
        lambda *own: f(*(own[wrt.index(i)] if i in wrt else x for i, x in enumerate(inputs))),
        *(inputs[i] for i in wrt),
    )


class Template:
    """A reference in normal form. A gradient's has the cotangent as its last input."""

    def __init__(self, graph: Graph, wrt: int | None, ignores: Collection[str]) -> None:
        self.ignores = ignores
        self.inputs, [self.root] = [graph.of[var] for var in graph.jaxpr.invars], graph.outputs
        self.wrt, self.names = wrt, {node.name for node in graph.nodes if node.readers}
        flows = [x for x in self.inputs if jnp.issubdtype(x.dtype, jnp.inexact)]
        # What it computes from its arrays, or from the cotangent, and would no longer build.
        self.inside = set(flows if wrt is None else self.inputs[-1:])
        for node in graph.nodes:
            if node.readers and any(x.node.source in self.inside for x in node.operands):
                self.inside.add(node)
        self.inside -= {*self.inputs}
        self.size = sum(bool(node.readers) for node in graph.nodes)
        # The primitive that a program must have at the root. A reshape counts if it merges axes.
        is_merged = without_units(self.root.shape) != without_units(self.root.source.shape)
        self.last = "reshape" if is_merged else self.root.source.name


@contextlib.contextmanager
def neutral_settings() -> Iterator[None]:
    """The program's equations have taken the user's settings in already."""
    with (
        jax.default_matmul_precision(None),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def template(found: Pattern, spec: Any, types: Sequence[Any], wrt: int | None) -> Template | None:
    """None if the reference does not take these. `types` has a shape and a dtype for each input."""
    return _template(found, spec, tuple(types), wrt, jax.enable_x64.value)


@functools.lru_cache(maxsize=4096)
def _template(found: Pattern, spec: Any, types: Any, wrt: int | None, x64: bool) -> Template | None:
    f = functools.partial(found.reference, spec)
    inputs = [jax.ShapeDtypeStruct(*both) for both in types]

    def gradient(*arrays: jax.Array) -> jax.Array:
        return pullback(f, [wrt or 0], arrays[:-1])[1](arrays[-1])[0]

    with neutral_settings(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        try:
            traced = jax.make_jaxpr(f)(*inputs)
            if wrt is not None:
                traced = jax.make_jaxpr(gradient)(*inputs, *traced.out_avals)
        except (TypeError, ValueError):
            return None
    return Template(Graph(without_dead_code(Level(traced.jaxpr).flat)), wrt, found.ignores)


def types_of(example: Example) -> list[tuple[Any, Any]]:
    """A dtype of `int` follows x64."""
    pairs = (x if x and isinstance(x[0], tuple) else (x, jnp.float32) for x in example.inputs)
    return [(shape, jax.dtypes.canonicalize_dtype(dtype, True)) for shape, dtype in pairs]
