"""Rules for broadcast products and for their gradients."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxgrad._optimize.expansions import EXPANSIONS, REDUCTIONS, unbroadcast_shape
from jaxgrad._optimize.graph import Graph, Op, Shape, View, is_backward, reorders, without_units
from jaxgrad._rules import replaced
from jaxgrad.ops.expansion import Expansion
from jaxgrad.ops.product import Product, Sums, Term, multiply_grad_p, multiply_p

# JAX emits a product's two gradients together, each as a product, a sum and a reshape or two.
_MAX_GAP = 8


def product(graph: Graph, eqn: JaxprEqn) -> Op | None:
    """mul(x, y)"""
    if eqn.primitive.name != "mul":
        return None
    result = eqn.outvars[0].aval
    if result.size == 1 or any(x.aval.dtype != result.dtype for x in eqn.invars):
        return None
    # XLA turns a product with a mask into a select, so that False * NaN is 0. Programs rely on it.
    if any(jnp.dtype(bool) in graph.origin(x)[1] for x in eqn.invars):
        return None
    factors = (graph.view(x).reshaped(x.aval.shape or (1,) * result.ndim) for x in eqn.invars)
    spec = Product(weak_type=result.weak_type)
    return Op(multiply_p, spec, tuple(factors), (View.of(eqn.outvars[0]),))


def conjugated_factor(graph: Graph, eqn: JaxprEqn) -> Op | None:
    """x * conj(y)"""
    op = graph.op_at(eqn, multiply_p)
    if not op:
        return None
    for i, flag in enumerate(("conjugate_x", "conjugate_y")):
        conj = graph.fusible_eqn(op.operands[i], "conj")
        if conj and conj.invars[0].aval.dtype == conj.outvars[0].aval.dtype:
            factor = graph.view(conj.invars[0]).reshaped(op.operands[i].shape)
            spec = dataclasses.replace(op.spec, **{flag: not getattr(op.spec, flag)})
            op = Op(multiply_p, spec, replaced(op.operands, i, factor), op.results)
    return op


def broadcast_factor(graph: Graph, eqn: JaxprEqn) -> Op | None:
    """x * broadcast_in_dim(y), where x has the axes that y lacks."""
    op = graph.op_at(eqn, multiply_p)
    if not op:
        return None
    for i, factor in enumerate(op.operands):
        broadcast = graph.fusible_eqn(factor, "broadcast_in_dim")
        if not broadcast or reorders(broadcast) or factor.shape != factor.atom.aval.shape:
            continue
        small = graph.view(broadcast.invars[0]).reshaped(unbroadcast_shape(broadcast))
        if lax.broadcast_shapes(small.shape, op.operands[1 - i].shape) == op.results[0].shape:
            return Op(multiply_p, op.spec, replaced(op.operands, i, small), op.results)
    return None


def expanded_factor(graph: Graph, eqn: JaxprEqn) -> Op | None:
    """x * repeat(y), or tile(y): a broadcast, once each expanded axis is split in two."""
    op = graph.op_at(eqn, multiply_p)
    if not op:
        return None
    for i, factor in enumerate(op.operands):
        inner = graph.fusible_op(factor, *EXPANSIONS)
        spec = inner and _at_rank(inner.spec, inner.results[0].shape, factor.shape)
        if inner and spec:
            split = _split(op, spec)
            sizes = _split_shape(factor.shape, spec, op.results[0].shape, copies=False)
            operands = replaced(split.operands, i, inner.operands[0].reshaped(sizes))
            if lax.broadcast_shapes(*(x.shape for x in operands)) == split.results[0].shape:
                return Op(multiply_p, op.spec, operands, split.results)
    return None


def summed_product(graph: Graph, eqn: JaxprEqn) -> Op | None:
    """reduce_sum(x * y), which is the gradient of a factor that was broadcast."""
    if eqn.primitive.name != "reduce_sum" or graph.view(eqn.outvars[0]).atom is not eqn.outvars[0]:
        return None
    terms = graph.view(eqn.invars[0])
    op = graph.fusible_op(terms, multiply_p)
    if not op or op.results[0].shape != terms.shape:
        return None
    shape = tuple(1 if axis in eqn.params["axes"] else n for axis, n in enumerate(terms.shape))
    return next(iter(_as_terms(op, View(eqn.outvars[0], shape))), None)


def product_summed_over_copies(graph: Graph, eqn: JaxprEqn) -> Op | None:
    """repeat_grad(x * y), or tile_grad: the gradient of a factor that was expanded."""
    outer = graph.op_at(eqn, *REDUCTIONS)
    op = outer and graph.fusible_op(outer.operands[0], multiply_p)
    if not outer or not op or op.results[0].shape != outer.operands[0].shape:
        return None
    full = op.results[0].shape
    result = outer.results[0].reshaped(_split_shape(full, outer.spec, full, copies=False))
    return next(iter(_as_terms(_split(op, outer.spec), result)), None)


def both_gradients(graph: Graph, eqn: JaxprEqn) -> Op | None:
    """sum(dout * y) in the shape of x, and sum(x * dout) in the shape of y: one pass over dout."""
    seconds = _halves(graph, eqn)
    here = graph.position(eqn.outvars[0])
    for position in range(here - 1, max(here - _MAX_GAP, 0) - 1, -1) if seconds else ():
        earlier = graph.eqns[position]
        for first in _halves(graph, earlier):
            for second in seconds:
                (dout, x), (shared, y) = first.operands, second.operands
                if (
                    dout.atom is shared.atom
                    and dout.shape == shared.shape
                    and (x.shape, y.shape) == (second.results[0].shape, first.results[0].shape)
                    and graph.position(y.atom) < position  # The call takes the first one's place.
                    and is_backward(earlier) == is_backward(eqn)
                ):
                    spec = Sums(first.spec.terms + second.spec.terms)
                    parts = (graph.ops[earlier.outvars[0]], graph.ops[eqn.outvars[0]])
                    results = first.results + second.results
                    return Op(multiply_grad_p, spec, (dout, x, y), results, parts)
    return None


def _halves(graph: Graph, eqn: JaxprEqn) -> list[Op]:
    """The ways to read an equation as one gradient of a product."""
    op = graph.op_at(eqn, multiply_p, multiply_grad_p) if len(eqn.outvars) == 1 else None
    if not op or len(op.results) != 1:
        return []
    var = eqn.outvars[0]
    if op.primitive is multiply_grad_p:
        (term,), (dout, factor) = op.spec.terms, op.operands
        if dout.atom.aval.dtype != factor.atom.aval.dtype or dout.shape != factor.shape:
            return [op] if dout.atom.aval.dtype == factor.atom.aval.dtype == var.aval.dtype else []
        flags = Product(term.conjugate_dout, term.conjugate_factor)
        return _as_terms(Op(multiply_p, flags, op.operands, (dout,)), op.results[0])
    return [] if _is_summed(graph, op) else _as_terms(op, op.results[0])


def _is_summed(graph: Graph, op: Op) -> bool:
    """Whether a product is already part of the sum that follows it."""
    var = op.results[0].atom
    reader = graph.readers.get(var) if graph.uses[var] == 1 else None
    if reader and reader.primitive.name == "reshape":
        reader = graph.readers.get(reader.outvars[0])
    return bool(
        reader and reader.primitive.name == "reduce_sum" and graph.op_at(reader, multiply_grad_p)
    )


def _as_terms(op: Op, result: View) -> list[Op]:
    """A product summed to `result`, once for each factor that is large enough to be dout."""
    full, dtype = op.results[0].shape, result.atom.aval.dtype
    if any(factor.atom.aval.dtype != dtype for factor in op.operands):
        return []
    summed = tuple(m != n for m, n in zip(result.shape, full, strict=True))
    real, flags = dtype.kind != "c", (op.spec.conjugate_x, op.spec.conjugate_y)
    return [
        Op(
            multiply_grad_p,
            Sums((Term(summed, real, *flags[::step]),)),
            op.operands[::step],
            (result,),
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


def _split(op: Op, spec: Expansion) -> Op:
    """A product with each expanded axis split into one of elements and one of copies."""
    full = op.results[0].shape
    x, y, result = (
        view.reshaped(_split_shape(view.shape, spec, full)) for view in op.operands + op.results
    )
    return Op(op.primitive, op.spec, (x, y), (result,))


def _split_shape(shape: Shape, spec: Expansion, full: Shape, copies: bool = True) -> Sequence[int]:
    """`shape`, which broadcasts to `full`, with the axes split and the copies perhaps left out."""
    sizes: list[int] = []
    for n, whole, count in zip(shape, full, spec.counts, strict=True):
        if count == 1:
            sizes.append(n)
        else:
            sizes += spec.split(n // count, count if copies else 1) if n == whole else (1, 1)
    return sizes
