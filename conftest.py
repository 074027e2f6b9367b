"""Settings for every test, the doctests in jaxgrad/ included."""

import os

import jax
import jax.numpy as jnp
import pytest

import jaxgrad

# Several workers share a GPU, and the first would otherwise take most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The sharding tests need four devices. Everything else runs on the first.
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jaxgrad=jaxgrad)


def _fail_if_skips_are_errors(report):
    if report.skipped and os.environ.get("JAXGRAD_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"JAXGRAD_NO_SKIPS is set, and this was skipped: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skips_are_errors((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skips_are_errors((yield))


def pytest_terminal_summary(terminalreporter, config):
    """Lists the skipped tests, so that `pytest @FILE` can run them once their needs are there."""
    if cache := getattr(config, "cache", None):
        skipped = sorted({report.nodeid for report in terminalreporter.stats.get("skipped", ())})
        (cache.mkdir("jaxgrad") / "skipped.txt").write_text("".join(f"{id}\n" for id in skipped))
