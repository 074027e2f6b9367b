"""Broadcast products, and their gradients."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._core.rules import MIN_BYTES
from jaxgrad._rewrite.candidate import Applied, Candidate
from jaxgrad._rewrite.canonical import Node, Shape, without_units
from jaxgrad._rewrite.find import Candidates, fusion
from jaxgrad._rewrite.match import Match
from jaxgrad._rewrite.pattern import Example, Guess, Phase, pattern
from jaxgrad._rewrite.patterns.expansion import EXPANSIONS, REDUCTIONS
from jaxgrad.ops.expansion import Expansion
from jaxgrad.ops.multiply.primitives import Product, Sums, Term, multiply_grad_p, multiply_p

# JAX emits a product's two gradients together, each as a product, a sum and a reshape or two.
_MAX_GAP = 8


def _product(spec: Product, x: jax.Array, y: jax.Array) -> jax.Array:
    return lax.mul(lax.conj(x) if spec.conjugate_x else x, lax.conj(y) if spec.conjugate_y else y)


def _example(conjugated: int, wrt: int | None = None) -> Example:
    factors = [((1, 3), jnp.complex64), ((2, 3), jnp.complex64)]
    return Example(Product(conjugated > 1, conjugated > 0), factors, wrt)


def _may_pay(root: Node) -> bool:
    """Most products in a program scale by a constant, or are small."""
    node = root if root.name == "mul" else root.given[0].source
    is_scaled = any(x.node.constant is not None for x in node.operands) and node is root
    return not is_scaled and 4 * node.size * node.dtype.itemsize >= MIN_BYTES


# Any sum of a product is the gradient of a factor that was broadcast.
@pattern(
    _product,
    multiply_p,
    [_example(0), _example(1), _example(2), _example(0, wrt=0), _example(1, wrt=0)],
    needs={"mul": None},
    phase=Phase.SPECIAL,
    may_pay=_may_pay,
)
def product(m: Match) -> Guess:
    node = m["mul"]
    # XLA turns a product with a mask into a select, so that False * NaN is 0. Programs rely on it.
    if any(x.is_mask or x.dtype != node.dtype for x in node.given) or not without_units(node.shape):
        return None
    if not jnp.issubdtype(node.dtype, jnp.inexact):
        return None
    spec = dataclasses.replace(m.example, weak_type=node.atom.aval.weak_type)
    x, y = (view.shape for view in m.operands(node))
    if not m.is_gradient:
        return spec, x, y
    total = m["reduce_sum"]
    if total.given[0].shape != node.shape or x != node.shape:
        return None
    return spec, tuple(1 if a in total.params["axes"] else n for a, n in enumerate(x)), y


@fusion
def expanded_factor(found: Candidates, node: Node) -> Candidate | None:
    """x * repeat(y), or tile(y): a broadcast, once each expanded axis is split in two."""
    op, nodes = found.op_at(node, multiply_p), found.nodes_at(node)
    if not op or op.operands[0].node.source is op.operands[1].node.source:
        return None
    for i, factor in enumerate(op.operands):
        inner = found.behind(factor, nodes)
        if not inner or not inner.op or inner.op.primitive not in EXPANSIONS:
            continue
        if not (spec := _at_rank(inner.op.spec, inner.op.results[0].shape, factor.shape)):
            continue
        full = op.results[0].shape
        small = inner.op.operands[0].reshaped(_split_shape(factor.shape, spec, full, copies=False))
        other, result = (
            x.reshaped(_split_shape(x.shape, spec, full)) for x in (op.operands[1 - i], *op.results)
        )
        if lax.broadcast_shapes(small.shape, other.shape) == result.shape:
            factors = (other, small) if i else (small, other)
            return Candidate.of(
                Applied(multiply_p, op.spec, factors, (result,)), nodes, inner.nodes
            )
    return None


@fusion
def summed_over_copies(found: Candidates, node: Node) -> Candidate | None:
    """repeat_grad(x * y), or tile_grad: the gradient of a factor that was expanded."""
    outer, nodes = found.op_at(node, *REDUCTIONS), found.nodes_at(node)
    inner = outer and found.behind(outer.operands[0], nodes)
    if (
        not outer
        or not inner
        or not (op := inner.op)
        or op.primitive not in (multiply_p, multiply_grad_p)
    ):
        return None
    if not (spec := _at_rank(outer.spec, outer.operands[0].shape, op.results[0].shape)):
        return None
    full = lax.broadcast_shapes(*(x.shape for x in op.operands))
    factors = tuple(x.reshaped(_split_shape(x.shape, spec, full)) for x in op.operands)
    result = outer.results[0].reshaped(_split_shape(op.results[0].shape, spec, full, copies=False))
    terms = _as_terms(op._replace(operands=factors, results=(result,)))
    return Candidate.of(terms[0], nodes, inner.nodes) if terms else None


@fusion
def both_gradients(found: Candidates, node: Node) -> Candidate | None:
    """sum(x * dout) in the shape of y, then sum(dout * y) in the shape of x: one pass over dout."""
    read = found.sources_at(node)
    for earlier in found.graph.before(node, _MAX_GAP):
        if read.isdisjoint(found.sources_at(earlier)):
            continue
        ops = (found.op_at(x, multiply_p, multiply_grad_p) for x in (earlier, node))
        for first, second in itertools.product(*map(_as_terms, ops)):
            (dout, x), (shared, y) = first.operands, second.operands
            if (
                (dout.node.source, dout.shape) == (shared.node.source, shared.shape)
                and (x.shape, y.shape) == (second.results[0].shape, first.results[0].shape)
                and y.nearest().position < earlier.position
                and earlier not in found.nodes_at(node)
            ):
                spec = Sums(first.spec.terms + second.spec.terms)
                op = Applied(multiply_grad_p, spec, (dout, x, y), first.results + second.results)
                return Candidate.of(op, found.nodes_at(earlier), found.nodes_at(node))
    return None


def _as_terms(op: Applied | None) -> list[Applied]:
    """A product, summed to its result, once for each factor that is large enough to be dout."""
    if not op or any(x.node.dtype != op.results[0].node.dtype for x in op.operands):
        return []
    [result], full = op.results, lax.broadcast_shapes(*(x.shape for x in op.operands))
    summed = tuple(m != n for m, n in zip(result.shape, full, strict=True))
    if op.primitive is multiply_p:
        flags = op.spec.conjugate_x, op.spec.conjugate_y
    else:
        flags = op.spec.terms[0].conjugate_dout, op.spec.terms[0].conjugate_factor
    is_real = result.node.dtype.kind != "c"
    return [
        Applied(
            multiply_grad_p,
            Sums((Term(summed, is_real, *flags[::step]),)),
            op.operands[::step],
            op.results,
        )
        for step in (1, -1)
        if op.operands[::step][0].shape == full
    ]


def _at_rank(spec: Expansion, shape: Shape, viewed: Shape) -> Expansion | None:
    """The expansion to `shape`, for a view of its result that has other unit axes."""
    if without_units(shape) != without_units(viewed):
        return None
    counts = (count for n, count in zip(shape, spec.counts, strict=True) if n != 1)
    return type(spec)(tuple(1 if n == 1 else next(counts) for n in viewed))


def _split_shape(shape: Shape, spec: Expansion, full: Shape, copies: bool = True) -> Sequence[int]:
    """`shape`, which broadcasts to `full`, with the axes split and the copies perhaps left out."""
    sizes: list[int] = []
    for n, whole, count in zip(shape, full, spec.counts, strict=True):
        if count == 1:
            sizes.append(n)
        else:
            sizes += spec.split(n // count, count if copies else 1) if n == whole else (1, 1)
    return sizes
