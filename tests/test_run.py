"""`python -m jaxgrad run`: a script sees what it sees under `python`, and is rewritten."""

import pytest

import jaxgrad.__main__
from tests.support import processes

SCRIPT = """
import atexit, os, pickle, sys
print([name for name in ("jax", "jaxgrad", "numpy") if name in sys.modules])
print(__name__, __file__, __package__, sys.argv, sys.path[0], sorted(os.environ))
os.environ["JAX_ENABLE_X64"] = "1"
import {first}
import jax, jax.numpy as jnp
jax.config.update("jax_num_cpu_devices", 3)
print(jnp.ones(1).dtype, jax.device_count())

class Checkpoint: ...
if __spec__ is None:
    atexit.register(lambda: print(len(pickle.dumps(Checkpoint()))))

pool = jax.jit(lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, (3,), (1,), "VALID"))
sys.exit(3 + ("jaxgrad_pool" in pool.lower(jnp.ones(4096)).as_text()))
"""


@pytest.mark.parametrize(
    ("command", "first"),
    [
        (["app/__main__.py"], "jax.numpy"),
        (["app/__main__.py"], "jaxgrad"),
        (["-m", "app"], "jax"),
    ],
)
def test_a_script_sees_what_it_does_under_python(tmp_path, command, first):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(SCRIPT.format(first=first))
    arguments, path = [*command, 3, "-m", "--", "-h"], str(processes.ROOT)
    started = [
        processes.start(*prefix, *arguments, cwd=tmp_path, PYTHONPATH=path)
        for prefix in ([], ["-m", "jaxgrad", "run"])
    ]
    (want, _), (got, errors) = (p.communicate(timeout=processes.TIMEOUT_S) for p in started)
    assert "float64 3" in want
    assert (got, [process.returncode for process in started]) == (want, [3, 4]), errors


def test_a_missing_script_is_named(capsys):
    with pytest.raises(SystemExit):
        jaxgrad.__main__.main(["run", "missing.py"])
    assert "there is no script 'missing.py'" in capsys.readouterr().err
