"""Inlines nested `jit` calls, as XLA will, so that a pattern can span them. Then puts back those in
which nothing was rewritten, since XLA's choices depend on how a program is nested."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import Atom
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxgrad._base.tracing import calls_library_op, is_own_file
from jaxgrad._rewrite import sink


class _Call(NamedTuple):
    """A `jit` equation, beside its inlined body. Either defines the same variables."""

    eqn: JaxprEqn
    body: list["JaxprEqn | _Call"]


class Level:
    """One jaxpr, and as `flat`, the same without its plain calls.

    `enter` is given each equation that remains, and may change the jaxprs inside it. `reopen` may
    give a jaxpr that stands for an equation, and takes its place for good.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        enter: Callable[[JaxprEqn], JaxprEqn] = lambda eqn: eqn,
        reopen: Callable[[JaxprEqn], Jaxpr | None] = lambda eqn: None,
    ) -> None:
        self.jaxpr, self._enter, self._reopen = jaxpr, enter, reopen
        self._reopened: dict[JaxprEqn, list[JaxprEqn]] = {}
        # For the equations that `enter` changed: what it was given, and what the program had.
        self.entered: dict[JaxprEqn, JaxprEqn] = {}
        self._originals: dict[JaxprEqn, JaxprEqn] = {}
        self._constants: sink.Recipes = {}
        self._tree, outvars = self._copy(jaxpr, {}, None, False)
        eqns = list(_leaves(self._tree))
        self.flat = jaxpr.replace(eqns=eqns, outvars=outvars, debug_info=jaxpr.debug_info)

    def rebuilt(self, replacements: Mapping[JaxprEqn, Sequence[JaxprEqn]]) -> Jaxpr:
        """The jaxpr with other equations in the place of some of `flat`'s."""
        if not (replacements := {**self._reopened, **replacements}):
            return self.jaxpr
        new = (eqn for eqns in replacements.values() for eqn in eqns)
        read = {x for eqn in new for x in eqn.invars if isinstance(x, Var)}

        def is_untouched(call: _Call) -> bool:
            return not any(
                eqn in replacements
                or any(x in read and x not in call.eqn.outvars for x in eqn.outvars)
                for eqn in _leaves(call.body)
            )

        # An equation with several results may come after a reader of one, which then waits for it.
        missing = {x for eqn, new in replacements.items() if not new for x in eqn.outvars}
        eqns, waiting = list[JaxprEqn](), list[JaxprEqn]()

        def is_ready(eqn: JaxprEqn) -> bool:
            return not any(isinstance(x, Var) and x in missing for x in eqn.invars)

        def place(eqn: JaxprEqn) -> None:
            waiting.append(eqn)
            missing.update(eqn.outvars)
            ready = eqn if is_ready(eqn) else None
            while ready:
                waiting.remove(ready)
                eqns.append(ready)
                missing.difference_update(ready.outvars)
                ready = next(filter(is_ready, waiting), None)

        def emit(nodes: list[JaxprEqn | _Call]) -> None:
            for node in nodes:
                if not isinstance(node, _Call):
                    for eqn in replacements.get(node, [self._originals.get(node, node)]):
                        place(eqn)
                elif is_untouched(node) and is_ready(node.eqn):
                    place(node.eqn)
                else:
                    emit(node.body)

        emit(self._tree)
        assert not waiting, "two candidates must not wait for each other"
        return self.flat.replace(eqns=eqns)

    def _copy(
        self, jaxpr: Jaxpr, renamed: dict[Var, Atom], caller: Any, blame_caller: bool
    ) -> tuple[list[JaxprEqn | _Call], list[Atom]]:
        """`caller` is the source of the call, or None at the top."""

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [renamed.get(x, x) if isinstance(x, Var) else x for x in atoms]

        nodes: list[JaxprEqn | _Call] = []
        for eqn in jaxpr.eqns:
            source, operands, outvars = eqn.source_info, read(eqn.invars), eqn.outvars
            if caller is not None:
                source = source.replace(
                    name_stack=caller.name_stack + source.name_stack,
                    traceback=caller.traceback if blame_caller else source.traceback,
                )
            if (inner := self._reopen(eqn)) is not None:
                arguments = dict(zip(inner.invars, operands, strict=True))
                body, results = self._copy(inner, arguments, source, True)
                renamed.update(zip(outvars, results, strict=True))
                self._reopened |= {leaf: [leaf] for leaf in _leaves(body)}
                nodes += body
                continue
            if _is_plain_call(eqn) or _is_softmax(eqn):
                [inner] = jaxprs_in_params(eqn.params)
                scope = source.replace(name_stack=source.name_stack.extend(_name_of(eqn)))
                arguments = dict(zip(inner.invars, operands, strict=True))
                is_library = calls_library_op(eqn) or _is_softmax(eqn)
                body, results = self._copy(inner, arguments, scope, is_library)
                renamed.update(zip(outvars, results, strict=True))
                call = eqn.replace(operands, _defining(results, operands), source_info=source)
                nodes.append(_Call(call, body))
                continue
            if caller is not None:  # One body may be inlined many times.
                outvars = [Var(var.aval) for var in outvars]
                renamed.update(zip(eqn.outvars, outvars, strict=True))
            copy = eqn.replace(operands, outvars, source_info=source)
            sink.note(copy, self._constants)
            filled = sink.with_constants_inside(copy, self._constants)
            nodes.append(entered := self._enter(filled))
            if entered is not copy:
                self.entered[entered], self._originals[entered] = filled, copy
        return nodes, read(jaxpr.outvars)


def _defining(results: Sequence[Atom], operands: Sequence[Atom]) -> list[Var]:
    """A call's results, with an unused variable for each literal and each one defined already."""
    defined, outvars = {x for x in operands if isinstance(x, Var)}, []
    for x in results:
        outvars.append(x if isinstance(x, Var) and x not in defined else Var(x.aval))
        defined.add(outvars[-1])
    return outvars


def _leaves(nodes: list[JaxprEqn | _Call]) -> Iterator[JaxprEqn]:
    for node in nodes:
        yield from _leaves(node.body) if isinstance(node, _Call) else [node]


def _name_of(call: JaxprEqn) -> str:
    return call.params.get("name") or call.params["call_jaxpr"].jaxpr.debug_info.func_name


def _is_softmax(eqn: JaxprEqn) -> bool:
    """Newer JAX gives softmax and logsumexp custom rules, which agree with their bodies'."""
    if eqn.primitive.name != "custom_jvp_call" or eqn.params["call_jaxpr"].consts:
        return False
    rule = eqn.params["jvp_jaxpr_fun"].debug_info
    return rule.func_name in ("_softmax_jvp", "_logsumexp_impl_jvp") and is_own_file(
        rule.func_filename or ""
    )


def _is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether the equation is a `jit` that says nothing beyond its body."""
    if eqn.primitive.name != "jit":
        return False
    params = eqn.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return not (
        eqn.effects
        or eqn.ctx.xla_metadata
        or params["jaxpr"].consts
        or params["compiler_options_kvs"]
        or getattr(params["inline"], "name", "").startswith("XLA_")
        or any((*params["in_layouts"], *params["out_layouts"]))
        or any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
    )
