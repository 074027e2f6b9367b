"""Measured exceptions to the default rule, and their file. docs/measuring.md has the format."""

import itertools
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxgrad._base import __version__
from jaxgrad._base.choices_v1 import rule_ids

FORMAT = 2

# Thousands of entries fit in this. A larger file is something else, and is not read.
_MAX_FILE_BYTES = 4 << 20

VERSIONS = f"jaxgrad {__version__} and jax {jax.__version__}"


class Group(NamedTuple):
    """Like ops: those of one name and dtype that one rule decides."""

    op: str
    dtype: str
    in_memory: bool  # Whether their large arrays are in memory without the kernel too.
    rule: str  # The id of the rule that decides them.


class Entry(NamedTuple):
    """What won for those ops of a group that read and write from `least` to `most` bytes."""

    device: str
    group: Group
    least: int
    most: float  # Infinite if there is no end.
    kernel: bool
    gain: float  # How many times as fast the step became.

    def __str__(self) -> str:
        op, dtype, in_memory, _ = self.group
        end = "or more" if self.most == math.inf else f"to {self.most:,}"
        place = "in memory" if in_memory else "fusable"
        ops = f"{op} in {dtype}, {place}, {self.least:,} {end} bytes"
        return f"{ops}: {'kernel' if self.kernel else 'xla'} gained {self.gain:.2f}x"


@dataclass(frozen=True, repr=False)
class Choices:
    """Where `jaxgrad.tune` measured a kernel, or XLA, to beat the default.

    Give it to `jaxgrad.jit` or to `jaxgrad.default_implementation`. Print it to see its choices.
    On another device, or with another version of jaxgrad or JAX, it only causes a warning.
    """

    entries: tuple[Entry, ...] = ()
    versions: str = VERSIONS
    untried: int = field(default=0, compare=False)  # The trials that the budget left out.

    def __repr__(self) -> str:
        return f"<Choices with {len(self.entries)} exceptions to the default>"

    def __str__(self) -> str:
        lines = [] if self.entries else ["Nothing that was tried beat the default."]
        for device, entries in itertools.groupby(self.entries, lambda entry: entry.device):
            lines += [f"On {device}:", *(f"  {entry}" for entry in entries)]
        if self.untried:
            lines.append(f"The budget ran out, with {self.untried} left to try.")
        return "\n".join(lines)

    def find(self, device: str, group: Group, nbytes: int) -> Entry | None:
        fitting = (e for e in self.entries if (e.device, e.group) == (device, group))
        return next((entry for entry in fitting if entry.least <= nbytes <= entry.most), None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a small JSON file, which `Choices.load` and `jaxgrad.jit` read."""
        entries = [
            {
                "device": entry.device,
                **entry.group._asdict(),
                "least_bytes": entry.least,
                "most_bytes": None if entry.most == math.inf else entry.most,
                "implementation": "kernel" if entry.kernel else "xla",
                "gain": entry.gain,
            }
            for entry in self.entries
        ]
        document = {"format": FORMAT, "versions": self.versions, "choices": entries}
        _as_path(path, "Choices.save: path").write_text(json.dumps(document, indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Choices":
        """Reads what `save` wrote. A damaged file is a `ValueError` that says where."""
        with _as_path(path, "Choices.load: path").open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        try:
            if len(data) > _MAX_FILE_BYTES:
                raise ValueError(f"it has over {_MAX_FILE_BYTES:,} bytes")
            return _parsed(json.loads(data, parse_float=_number, parse_constant=str))
        except (ValueError, OverflowError, RecursionError) as error:
            raise ValueError(
                f"{os.fspath(path)} is damaged, or is no file of jaxgrad's choices: {error}. "
                "Tune again to replace it."
            ) from None


def as_choices(value: Any, argument: str) -> Choices:
    return value if isinstance(value, Choices) else Choices.load(_as_path(value, argument))


def _as_path(value: Any, argument: str) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{argument} must name a file of choices, got {type(value)}")
    return Path(value).expanduser()


_NAMES = {bool: "true or false", float: "a number", int: "an integer", list: "a list", str: "text"}


def _number(text: str) -> float:
    """Some tools write every integer with a point."""
    return int(value) if (value := float(text)).is_integer() else value


def _field(record: Any, where: str, key: str, kind: type) -> Any:
    if not isinstance(record, dict) or key not in record:
        raise ValueError(f"{where} has no {key!r}")
    if type(record[key]) not in (kind, int if kind is float else kind):
        raise ValueError(f"{key!r} in {where} must be {_NAMES[kind]}, got {record[key]!r:.40}")
    return record[key]


def _parsed(document: Any) -> Choices:
    version = _field(document, "the file", "format", int)
    if version > FORMAT:
        return Choices(versions=f"a later jaxgrad, whose files have format {version}")
    if version < 1:
        raise ValueError(f"'format' must be at least 1, got {version}")
    records = _field(document, "the file", "choices", list)
    entries = (_entries(record, f"choice {i + 1}", version) for i, record in enumerate(records))
    return Choices(tuple(itertools.chain(*entries)), _field(document, "the file", "versions", str))


def _entries(record: Any, where: str, version: int) -> list[Entry]:
    def read(key: str, kind: type) -> Any:
        return _field(record, where, key, kind)

    op, dtype, name = (read(key, str).strip().lower() for key in ("op", "dtype", "implementation"))
    ids = [read("rule", str).strip().lower()] if version > 1 else rule_ids(op, read("default", str))
    groups = [Group(op, dtype, read("in_memory", bool), rule) for rule in ids]
    least = read("least_bytes", int)
    most = math.inf if record.get("most_bytes", 0) is None else read("most_bytes", int)
    if name not in ("kernel", "xla"):
        raise ValueError(f"'implementation' in {where} must be 'kernel' or 'xla', got {name!r:.40}")
    if not 0 <= least <= most:
        raise ValueError(f"the bytes in {where} must be a range, got {least} to {most}")
    device, gain = read("device", str), float(read("gain", float))
    return [Entry(device, group, least, most, name == "kernel", gain) for group in groups]
