"""Softmax, log-softmax and cross-entropy along the last axis.

Losses differ in what they do with a few numbers for each row, and that is left as it is written.
Each pass over all the logits is replaced by itself, and XLA merges the calls that are alike.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._base.config import Policy
from jaxgrad._rewrite.algebra.region import NARROW, behind_casts, escapes
from jaxgrad._rewrite.candidate import Candidate
from jaxgrad._rewrite.canonical import Node, View, long_axes, without_units
from jaxgrad._rewrite.find import Candidates, layer_at
from jaxgrad._rewrite.patterns.exponentials import Shifted, shifted
from jaxgrad.ops.cross_entropy.primitives import (
    ExpSums,
    as_classes,
    exp_sums_grad_p,
    exp_sums_p,
    picked,
    shift_for,
)
from jaxgrad.ops.primitive import bind

_Mode = lax.GatherScatterMode

# ---- What stands in


@dataclass(frozen=True)
class _Piece:
    dtype: Any
    is_stopped: bool
    is_guarded: bool
    steps: tuple[str, ...] = ()  # What is done with each further array of one number for each row.
    sign: int = 1
    mode: Any = None  # For classes, what becomes of those that are out of range.

    def lead(self, maxima: jax.Array) -> jax.Array:
        """Our shift less the program's. It is zero, but may have a derivative, or be NaN."""
        theirs = lax.stop_gradient(maxima) if self.is_stopped else maxima
        theirs = jnp.where(jnp.isfinite(maxima), theirs, 0) if self.is_guarded else theirs
        return jnp.where(jnp.isfinite(theirs), shift_for(maxima) - theirs, jnp.nan)

    def classes(self, ids: jax.Array, count: int) -> jax.Array:
        clips = self.mode is _Mode.CLIP
        inside = as_classes(ids, count)
        return jnp.where((inside < 0) & clips, jnp.where(ids < 0, 0, count - 1), inside).astype(
            jnp.int32
        )


def _sums(policy: Policy, x: jax.Array, *labels: jax.Array) -> list[jax.Array]:
    return bind(exp_sums_p, ExpSums(x.ndim), policy, x, *labels)


def _statistics(piece: _Piece, policy: Policy, *inputs: jax.Array) -> list[jax.Array]:
    """The steps say which of the two each result is."""
    sums, *_, maxima = _sums(policy, *inputs)
    found = {"max": maxima, "sum": sums * jnp.exp(piece.lead(maxima))}
    return [found[step].astype(piece.dtype) for step in piece.steps]


def _scaled(piece: _Piece, policy: Policy, x: jax.Array, maxima: jax.Array, *rest: Any) -> Any:
    """The exponentials, times or over some rows, and perhaps plus labels times their weights."""
    maxima, rows = (
        maxima.astype(jnp.float32),
        [y.astype(jnp.float32) for y in rest[: len(piece.steps)]],
    )
    factor = jnp.exp(piece.lead(maxima))
    for step, row in zip(piece.steps, rows, strict=True):
        factor = factor * row if step == "mul" else factor / row
    weights, labels = [], list(rest[len(rows) :][:1])
    if labels:
        given = rest[-1].astype(jnp.float32) if len(rest) > len(rows) + 1 else 1
        weights = [jnp.ones_like(factor) * given * piece.sign]
        labels = [piece.classes(labels[0], x.shape[-1])] if piece.mode else labels
    operands = (
        factor,
        *weights,
        lax.stop_gradient(maxima),
        x.astype(jnp.promote_types(x.dtype, piece.dtype)),
        *labels,
    )
    return bind(exp_sums_grad_p, ExpSums(x.ndim), policy, *operands)[0].astype(piece.dtype)


def _at_classes(piece: _Piece, policy: Policy, x: jax.Array, ids: jax.Array, *rows: Any) -> Any:
    """x less some rows, at one class in each. The step names what one out of range gives."""
    classes = piece.classes(ids, x.shape[-1])
    own = functools.reduce(jnp.subtract, rows, picked(x, classes).astype(piece.dtype))
    return jnp.where(classes < 0, float(piece.steps[0]), own).astype(piece.dtype)


def _with_labels(piece: _Piece, policy: Policy, x: jax.Array, labels: jax.Array, log: Any) -> Any:
    _, labelled, weights, maxima = _sums(policy, x, labels)
    return (labelled + (piece.lead(maxima) - log.astype(weights.dtype)) * weights).astype(
        piece.dtype
    )


def _of_labels(piece: _Piece, policy: Policy, x: jax.Array, labels: jax.Array, row: Any) -> Any:
    """The sum of the labels times their row's weight."""
    if piece.mode:
        total = jnp.where(piece.classes(labels, x.shape[-1]) < 0, 0, row)
    else:
        total = _sums(policy, x, labels)[2] * row.astype(jnp.float32)
    return (total * piece.sign).astype(piece.dtype)


# ---- Finding it


class _Labels(NamedTuple):
    """An array as labels times a weight for each row."""

    labels: View
    weights: list[View]  # None, or one.
    mode: Any = None  # If the labels are classes.
    sign: int = 1


@layer_at("exp_sums", "exp")
def cross_entropy(found: Candidates, node: Node) -> list[Candidate] | None:
    softmax = shifted(node)
    if not softmax or node in found.claimed or node.dtype not in NARROW:
        return None
    is_last = softmax.axes == tuple(long_axes(softmax.x.shape)[-1:])
    if not is_last or not softmax.axes or softmax.is_transposed:
        return None
    pieces = list(_Logits(found, softmax).candidates())
    if escapes(node, {result for piece in pieces for result in piece.results}):
        return None  # XLA would build the exponentials all the same.
    found.claimed.add(softmax.maximum)
    return pieces


class _Logits:
    def __init__(self, found: Candidates, softmax: Shifted) -> None:
        self.found, self.softmax = found, softmax
        self.shape = without_units(softmax.x.shape)
        self.rows = (*self.shape[:-1], 1)
        self.x = behind_casts(softmax.x).reshaped(self.shape)

    def _candidate(self, f: Any, inputs: Any, *results: Node, **more: Any) -> Candidate:
        piece = _Piece(results[0].dtype, self.softmax.is_stopped, self.softmax.is_guarded, **more)
        return Candidate(f, piece, tuple(inputs), results, frozenset(results))

    def _is_full(self, node: Node) -> bool:
        return without_units(node.shape) == self.shape

    def _row(self, node: Node, i: int) -> View | None:
        """An operand of an elementwise op on all the logits, if it has one number for each row."""
        view = node.operands[i]
        if not self._is_full(node):
            return None
        if node.reads(i)[-1] == 1:
            return view.reshaped(node.reads(i))
        is_cast = view.node.source.name == "convert_element_type"
        is_cast = is_cast and view.node.source.given[0].dtype in NARROW
        return self._row(view.node.source, 0) if is_cast else None

    def _totals(self, node: Node) -> list[Node]:
        """Its sums along the classes."""
        last = [len(self.shape) - 1]
        casts = (r for r in node.readers if r.name == "convert_element_type" and r.dtype in NARROW)
        readers = (reader for x in (node, *casts) for reader in x.readers)
        sums = (r for r in readers if r.name == "reduce_sum" and r.reads(0) == self.shape)
        return [total for total in dict.fromkeys(sums) if total.form()["axes"] == last]

    def _beside(self, x: Node, *names: str) -> Iterator[tuple[Node, int]]:
        """Its elementwise readers of these kinds, with the position of their other operand."""
        for node in dict.fromkeys(x.readers):
            if node.name in names and self._is_full(node) and len(node.operands) == 2:
                is_first = node.operands[0].node.source is x
                if (is_first or node.name in ("add_any", "mul")) and node.reads(
                    not is_first
                ) == self.shape:
                    yield node, int(is_first)

    def _indexes_rows(self, node: Node) -> bool:
        """Whether a gather or a scatter has one index into each row, in the rows' order."""
        _, collapsed, indexed, batch, shared = node.params["dimension_numbers"]
        x, ids = (view.shape for view in node.operands[:2])
        *rows, last = long_axes(x)
        fits = without_units(x) == self.shape and tuple(indexed) == (last,) and last in collapsed
        pairs = [(a, b) for a, b in zip(batch, shared, strict=True) if x[a] > 1]
        return (
            fits
            and pairs == list(zip(rows, long_axes(ids), strict=False))
            and len(pairs) == len(rows) == len(long_axes(ids))
        )

    def _one_hot(self, view: View) -> View | None:
        """Its classes."""
        cast = view.node.source
        test = cast.given[0].source if cast.name == "convert_element_type" else cast
        if test.name != "eq" or not self._is_full(test):
            return None
        for i, places in enumerate(test.operands):
            iota, ids = places.node.source, self._row(test, 1 - i)
            counts = iota.name == "iota" and iota.shape[iota.params["dimension"]] == iota.size
            is_along = test.reads(i) == (*[1] * (len(self.shape) - 1), self.shape[-1])
            if counts and is_along and ids and ids.shape == self.rows and iota.dtype.kind in "iu":
                return ids if iota.size <= jnp.iinfo(iota.dtype).max else None
        return None

    def _labels(self, view: View) -> _Labels:
        node = view.node.source
        if node.name == "neg" and self._is_full(node) and node.reads(0) == self.shape:
            inner = self._labels(node.operands[0])
            return inner._replace(sign=-inner.sign)
        if node.name == "scatter-add" and node.given[0].constant == 0 and self._indexes_rows(node):
            ids, weights = (x.reshaped(self.rows) for x in node.operands[1:])
            return _Labels(ids, [weights], node.params["mode"])
        for i in range(2 * (node.name == "mul")):
            if (row := self._row(node, i)) and node.reads(1 - i) == self.shape:
                labels = node.operands[1 - i]
                if classes := self._one_hot(labels):
                    return _Labels(classes, [row], _Mode.FILL_OR_DROP)
                return _Labels(behind_casts(labels).reshaped(self.shape), [row])
        return _Labels(view.reshaped(self.shape), [])

    def candidates(self) -> Iterator[Candidate]:
        softmax, twins_of = self.softmax, self.found.graph.twins_of
        if not (totals := self._totals(softmax.exp)):
            return
        losses = list(self._losses())
        dense = [c.inputs[1] for c in losses if c.f is _with_labels][:1]
        # Softmax and logsumexp of the same logits share their maximum.
        maxima = [] if softmax.maximum in self.found.claimed else twins_of(softmax.maximum)
        sums = twins_of(totals[0])
        for nodes, step in ((maxima, "max"), (sums, "sum")):
            if nodes:
                yield self._candidate(
                    _statistics, [self.x, *dense], *nodes, steps=(step,) * len(nodes)
                )
        yield from losses
        yield from self._gradients(softmax.exp, (), [], dense)

    def _losses(self) -> Iterator[Candidate]:
        """What is taken from log-softmax at the labels."""
        difference = self.softmax.difference
        shift = self._row(difference, 1)
        for node, i in self._beside(difference, "sub"):
            if not (log := self._row(node, i)):
                continue
            for gather in (r for r in node.readers if r.name == "gather" and self._indexes_rows(r)):
                fill, mode = gather.params["fill_value"], gather.params["mode"]
                inputs = self.x, gather.operands[1].reshaped(self.rows), shift, log
                mode = mode if mode is _Mode.FILL_OR_DROP else _Mode.CLIP
                yield self._candidate(
                    _at_classes, inputs, gather, steps=(repr(float(fill or 0)),), mode=mode
                )
            for product, j in self._beside(node, "mul"):
                labels = product.operands[j]
                for total in self._totals(product) if product.reads(j) == self.shape else ():
                    if ids := self._one_hot(labels):
                        inputs = self.x, ids, shift, log
                        yield self._candidate(
                            _at_classes, inputs, total, steps=("0",), mode=_Mode.FILL_OR_DROP
                        )
                    elif labels.node.source is not node and not labels.node.is_mask:
                        dense = behind_casts(labels).reshaped(self.shape)
                        yield self._candidate(_with_labels, (self.x, dense, log), total)

    def _gradients(
        self, node: Node, steps: tuple[str, ...], rows: list[View], dense: list[View]
    ) -> Iterator[Candidate]:
        """The exponentials times a number for each row, as in softmax and in the gradients."""
        inputs = self.x, View(self.softmax.maximum, self.rows), *rows
        scaled = [(r, row) for r, i in self._beside(node, "div", "mul") if (row := self._row(r, i))]
        for reader, row in scaled if len(steps) < 2 else ():
            if not row.node.is_mask:  # XLA takes False * NaN for 0.
                yield from self._gradients(reader, (*steps, reader.name), [*rows, row], dense)
        if not steps:
            return
        yield self._candidate(_scaled, inputs, node, steps=steps)
        for total, i in self._beside(node, "add_any"):
            if total.reads(i) != self.shape:
                continue
            labels, weights, mode, sign = term = self._labels(total.operands[i])
            more = {"steps": steps, "mode": mode, "sign": sign}
            yield self._candidate(_scaled, (*inputs, labels, *weights), total, **more)
            if weights and (mode or any(x.node.source is labels.node.source for x in dense)):
                yield from self._sums_of(total.operands[i].node.source, term)

    def _sums_of(self, node: Node, term: _Labels) -> Iterator[Candidate]:
        """Log-softmax's gradient sums its cotangent."""
        negated = [(reader, -1) for reader in node.readers if reader.name == "neg"]
        for source, sign in ((node, 1), *negated):
            for total in self._totals(source):
                inputs, more = (self.x, term.labels, *term.weights), {"mode": term.mode}
                yield self._candidate(_of_labels, inputs, total, sign=sign * term.sign, **more)
