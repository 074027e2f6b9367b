"""`enable`, `disable` and `python -m jaxgrad run`."""

import contextlib
import functools
import itertools
import sys
import threading

import jax
import pytest

import jaxgrad
from jaxgrad._base import internals
from tests.optimize.checks import assert_equivalent, sum_pool
from tests.support.harness import custom_calls, noise

X = noise((64, 48))


def smooth(x):
    return sum_pool(x, (1, 3), (1, 1))


def calls(f):
    return custom_calls(f.lower(X).compile())


def test_it_reaches_a_function_that_was_jitted_and_called_earlier():
    f = jax.jit(smooth)
    want = f(X)
    with jaxgrad.enable():
        assert calls(f) == calls(jaxgrad.jit(smooth)) == ["pool"]
        assert_equivalent(f(X), want)
    assert calls(f) == []


def test_it_nests_and_works_without_a_block():
    jaxgrad.enable()
    try:
        with jaxgrad.enable():
            with jaxgrad.disable():
                assert calls(jax.jit(smooth)) == []
            assert calls(jax.jit(smooth)) == ["pool"]
        assert calls(jax.jit(smooth)) == ["pool"]
    finally:
        jaxgrad.disable()
    assert calls(jax.jit(smooth)) == []


def is_on():
    return "jaxgrad_" in jax.jit(lambda x: smooth(x)).lower(X).as_text()


def test_blocks_may_overlap_in_two_threads():
    entered, left, inside = threading.Event(), threading.Event(), []

    def second():
        with jaxgrad.enable():
            entered.set(), left.wait(), inside.append(is_on())

    thread = threading.Thread(target=second)
    with jaxgrad.enable():
        thread.start(), entered.wait()
    left.set(), thread.join()
    assert (inside, is_on()) == ([True], False)


def test_a_bare_call_ends_with_the_block_around_it():
    with jaxgrad.disable():
        jaxgrad.enable()
        assert is_on()
    assert not is_on()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_hooks_may_end_in_any_order(order, monkeypatch):
    """Ours for the rewrite, ours for `run --explain`, and another library's around them."""
    module, seen = sys.modules["jax._src.interpreters.pxla"], []
    monkeypatch.setattr(module, "lower_sharding_computation", module.lower_sharding_computation)
    blocks = [contextlib.ExitStack() for _ in order]

    def watch(program, platforms):
        seen.append("ours")
        return program

    blocks[0].enter_context(jaxgrad.enable())
    internals.before_lowering.add(watch, first=True)
    blocks[1].callback(internals.before_lowering.remove, watch)
    inner = module.lower_sharding_computation
    module.lower_sharding_computation = functools.wraps(inner)(
        lambda *args, **kwargs: seen.append("theirs") or inner(*args, **kwargs)
    )
    blocks[2].callback(setattr, module, "lower_sharding_computation", inner)
    for count, ended in enumerate(order, 1):
        blocks[ended].close()
        seen.clear()
        left = order[count:]
        assert (is_on(), "ours" in seen, "theirs" in seen) == (0 in left, 1 in left, 2 in left)


def test_an_export_stays_portable():
    with jaxgrad.enable():
        exported = jax.export.export(jax.jit(smooth))(X)
    assert "custom_call" not in exported.mlir_module()
    assert_equivalent(exported.call(X), jax.jit(smooth)(X))


def test_an_unknown_jax_warns_once_and_changes_nothing(monkeypatch):
    module = sys.modules["jax._src.interpreters.pxla"]
    original = module.lower_sharding_computation
    monkeypatch.setattr(module, "lower_sharding_computation", lambda *a, **k: original(*a, **k))
    internals._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="does not know jax") as caught:
        for _ in range(2):
            with jaxgrad.enable():
                assert calls(jax.jit(smooth)) == []
    assert len(caught) == 1
