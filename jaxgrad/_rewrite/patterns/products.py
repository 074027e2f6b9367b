"""The kinds of matrix product that XLA:CPU runs far from the limit, with what follows them."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgrad._base.config import Policy
from jaxgrad._core import sharding
from jaxgrad._native import devices
from jaxgrad._rewrite.algebra import axes
from jaxgrad._rewrite.algebra.axes import Axis, Layout, Order, UnfitError, arranged, size_of
from jaxgrad._rewrite.algebra.region import NARROW, Input, factor_of, source_of
from jaxgrad._rewrite.candidate import Candidate
from jaxgrad._rewrite.canonical import Node, View
from jaxgrad._rewrite.find import Candidates, layer_at
from jaxgrad._rewrite.patterns.activations import is_built_anyway, rectified
from jaxgrad._rewrite.patterns.chains import along
from jaxgrad.ops.epilogue import Epilogue
from jaxgrad.ops.primitive import bind
from jaxgrad.ops.product import Product, multiplies_pairs, product_p, product_xla

# Below so many multiply-adds, a call costs more than it can save.
_LEAST_WORK, _LEAST_MATRIX = 1 << 16, 1 << 12  # In all, and in each of a batch.
_FEW = 4  # Rows for which a product takes the time of reading its matrix.
# XLA spends much of a product packing its operands, if it has so few rows or so little work.
_THIN, _SMALL_WORK = 32, 1 << 24
# With so few weights, a layer's time goes to its passes over memory, which the epilogue saves.
_NARROW_WEIGHTS = 128 * 128
# Before 0.11, XLA:CPU multiplies half precision by way of copies in float32.
_XLA_WIDENS = jax.__version_info__ < (0, 11)
# Before 0.12, it is slow on a transposed first operand, and on what surrounds a bfloat16 product.
_XLA_TRANSPOSES = jax.__version_info__ < (0, 12)


@dataclass(frozen=True)
class _Matrices:
    """How some arrays with named axes make the operands and the result of one product."""

    spec: Product
    batch: Order
    rows: Order
    terms: Order
    columns: Order
    given: tuple[Order, ...]
    result: Order
    operand_dtype: Any = None  # If they are cast first.
    in_xla: bool = False

    def stored(self, i: int) -> tuple[Order, Order, Order]:
        own = ((self.rows, self.terms), (self.terms, self.columns), (self.rows, self.columns))[i]
        return self.batch, *own[:: -1 if i < 2 and self.spec.transposed[i] else 1]  # type: ignore[return-value]


def _ours(m: _Matrices, policy: Policy, *arrays: jax.Array) -> list[jax.Array]:
    def matrices(x: jax.Array, order: Order, parts: tuple[Order, ...]) -> jax.Array:
        return arranged(x, order, sum(parts, ())).reshape(list(map(size_of, parts)))

    shapes = [m.stored(0), m.stored(1), *[((), (), m.columns)] * m.spec.epilogue.bias, m.stored(2)]
    operands = list(map(matrices, arrays, m.given, shapes))
    operands[:2] = (x.astype(m.operand_dtype or x.dtype) for x in operands[:2])
    y = product_xla(m.spec, *operands) if m.in_xla else bind(product_p, m.spec, policy, *operands)
    order = sum(m.stored(2), ())
    return [arranged(y.reshape([axis.size for axis in order]), order, m.result)]


def _with_mask(m: _Matrices, policy: Policy, *arrays: jax.Array) -> list[jax.Array]:
    [y] = _ours(m, policy, *arrays)
    return [y, y > 0]


def _sizes(m: _Matrices) -> list[int]:
    return list(map(size_of, (m.rows, m.terms, m.columns)))


def _is_slow(m: _Matrices, dtype: Any) -> bool:
    """Whether the kernel beats XLA's own product."""
    rows, terms, columns = _sizes(m)
    if rows * terms * columns < _LEAST_MATRIX or columns <= _FEW:
        return False
    if rows <= _FEW:
        return True
    is_small = rows * terms * columns <= _SMALL_WORK or rows <= _THIN
    is_gradient, is_narrow = m.spec.transposed[0], terms * columns <= _NARROW_WEIGHTS
    if is_gradient and terms <= _FEW:
        return False
    if is_small or is_narrow or (is_gradient and rows * columns <= _NARROW_WEIGHTS):
        return True
    # AVX2 cannot multiply half precision, so there XLA widens it in every version.
    if dtype != jnp.float32 and (_XLA_WIDENS or devices.instruction_set() == "avx2"):
        return True
    return _XLA_TRANSPOSES and (is_gradient or (dtype == jnp.bfloat16 and multiplies_pairs()))


def _asks_for_bfloat16(dot: Node) -> bool:
    """An equation cannot tell that setting from `precision="default"`, which allows no loss."""
    is_set = jax.config.jax_default_matmul_precision == "bfloat16"  # type: ignore[attr-defined]
    return is_set and dot.params["precision"] == (lax.Precision.DEFAULT,) * 2


@layer_at("product", "dot_general")
def product(found: Candidates, dot: Node) -> list[Candidate] | None:
    nodes, precision = (dot, *dot.given), dot.params["precision"]
    (summed, _), _ = dot.params["dimension_numbers"]
    terms = math.prod(dot.given[0].shape[a] for a in summed)
    # By attention, or by a resize.
    is_taken = dot in found.claimed or any(other.f is along for other in found.at.get(dot, ()))
    if is_taken or dot.size * terms < _LEAST_WORK or terms == 1:
        return None
    is_plain = precision is None or isinstance(precision, tuple)
    is_plain &= all(x.dtype in NARROW and not x.is_mask for x in nodes)
    if not is_plain or sharding.is_sharded(x.atom.aval for x in nodes):
        return None
    own = axes.with_axes_of(dot.shape, functools.partial(_candidates, found, dot))
    return [candidate.with_twins(found.graph) for candidate in own or ()]


def _peeled(found: Candidates, given: Input) -> Input:
    """From before any casts and transposes, unless another op would give one of those. Then
    reading what is behind it would keep all that op's equations alive."""
    try:
        source = source_of(given, spreads=False)
    except UnfitError:
        return given
    node = given.view.node.source
    while node is not source.view.node.source:
        if node in found.claimed or found.at.get(node):
            return given
        node = node.operands[0].node.source
    return source


def _candidates(found: Candidates, dot: Node, layout: Layout) -> list[Candidate] | None:
    (summed, _), (batch, _) = dot.params["dimension_numbers"]
    first, parts = dot.given[0].shape, axes.apart(layout, dot.shape)
    terms = [{Axis(-1 - a, first[a]): 1} if first[a] > 1 else {} for a in summed]
    split, shared = len(first) - len(summed), [*terms, *parts[: len(batch)]]
    frees = parts[len(batch) : split], parts[split:]
    written = [factor_of(dot, i, shared, free) for i, free in enumerate(frees)]
    pair, y = [_peeled(found, x) for x in written], dot
    while len(y.readers) == 1 and y.readers[0].name == "transpose":
        y, layout = y.readers[0], axes.transposed(layout, y.readers[0])

    m, pair = _as_matrices(pair, axes.order_of(layout), y.dtype)
    dtype = jnp.promote_types(*(x.dtype for x in dot.given))
    pairs_pay = min(_sizes(m)) > _THIN and multiplies_pairs()
    if dtype == jnp.float32 and pairs_pay and _asks_for_bfloat16(dot):
        return [_with_epilogue(replace(m, operand_dtype=jnp.bfloat16), pair, y, layout, dot)]
    if _is_slow(m, dtype):
        return [_with_epilogue(m, pair, y, layout, dot)]
    # XLA runs half precision at half its speed if a transpose comes before it.
    if dtype != jnp.float32 and {x.order for x in written} != {x.order for x in pair}:
        views = tuple(x.named for x in pair)
        return [Candidate(_ours, replace(m, in_xla=True), views, (y,), frozenset({dot, y}))]
    return None


def _as_matrices(pair: list[Input], result: Order, dtype: Any) -> tuple[_Matrices, list[Input]]:
    batch = tuple(axis for axis in result if all(axis in x.layout for x in pair))
    own = [tuple(a for a in x.order if a in result and a not in batch) for x in pair]
    # The result's last axis is among the columns. A vector is a row, though.
    last = next((axis for axis in reversed(result) if axis not in batch), None)
    if (last in own[0] and own[1]) or not own[1]:
        pair, own = pair[::-1], own[::-1]
    larger = max(pair, key=lambda x: x.view.node.size)
    terms = tuple(axis for axis in larger.order if axis not in result)
    ends = [next((a for a in reversed(x.order) if a not in batch), None) for x in pair]
    spec = Product((ends[0] not in terms, ends[1] in terms), dtype)
    return _Matrices(spec, batch, own[0], terms, own[1], tuple(x.order for x in pair), result), pair


def _with_epilogue(
    m: _Matrices, pair: list[Input], y: Node, layout: Layout, dot: Node
) -> Candidate:
    inputs, nodes, after, masks = list(pair), {dot, y}, Epilogue(), list[Node]()
    while m.result == sum(m.stored(2), ()) and not after.residual and len(y.readers) == 1:
        [add] = y.readers
        if add.name not in ("add", "add_any") or len(add.operands) != 2 or add.size != y.size:
            break
        [view] = (x for x in add.operands if x.node.source is not y)
        other = Input(view, axes.of_operand(layout, add.shape, view))
        if not after and other.order == m.columns and view.node.size == size_of(m.columns):
            after = Epilogue(bias=True)
        elif view.node.size == y.size and is_built_anyway(view.node.source):
            after = replace(after, residual=True)
        else:
            break
        inputs.append(other)
        nodes.add(y := add)
    if m.result == sum(m.stored(2), ()) and (relu := rectified(y)):
        after, y, masks = replace(after, activation=relu.activation), relu.result, relu.masks
    m = replace(m, spec=replace(m.spec, epilogue=after), given=tuple(x.order for x in inputs))
    views: tuple[View, ...] = tuple(x.named for x in inputs)
    return Candidate(_with_mask if masks else _ours, m, views, (y, *masks), frozenset({*nodes, y}))
