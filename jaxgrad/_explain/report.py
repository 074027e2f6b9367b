"""What `explain` returns."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jaxgrad._explain import layout, summary

Shape = tuple[int, ...]

FORMAT = 2


@dataclass(frozen=True, kw_only=True)
class Finding:
    """An op of one of our kinds. A near miss, which the rewrite left to XLA, is only this."""

    op: str
    source: str  # "path:line"
    layer: str  # Its named scopes, such as a flax module's path or a Keras layer's name.
    as_written: tuple[Shape, ...]  # The arrays that it reads and writes, as the program has them.
    operands: tuple[Shape, ...]
    results: tuple[Shape, ...]
    dtype: Any
    reason: str
    hint: str | None  # What the user can do about it, if anything.
    bytes_read: int
    bytes_written: int


@dataclass(frozen=True, kw_only=True)
class Row(Finding):
    """An op of ours. Under explicit sharding or `shard_map`, shapes and bytes are one device's."""

    implementation: Literal["kernel", "xla"]
    strategy: str | None  # None without a kernel.
    rewritten: bool  # False for a direct call.
    seconds: float | None = None
    # The time only to move these bytes ("mem") or only to do its multiply-adds ("fma"), if longer.
    limit_seconds: float | None = None
    bound: Literal["mem", "fma"] | None = None

    @property
    def gigabytes_per_second(self) -> float | None:
        return (self.bytes_read + self.bytes_written) / self.seconds / 1e9 if self.seconds else None

    @property
    def share_of_limit(self) -> float | None:
        return self.limit_seconds / self.seconds if self.seconds and self.limit_seconds else None


@dataclass(frozen=True)
class Difference:
    """That of the result in which rounding explains it least."""

    absolute: float  # The largest between two elements. It is infinite if only one is finite.
    scale: float  # The largest magnitude in that array under `jax.jit`.
    where: str
    dtype: Any
    roundings: float | None  # `absolute` in roundings of a float as large as `scale`.
    sensitivity: float | None  # How far one rounding of the arguments moves it under `jax.jit`.
    harmless: bool | None  # None if the budget left no time to tell.


@dataclass(frozen=True)
class Step:
    """The whole function, by "jax.jit", "jaxgrad.jit" and on a CPU "jaxgrad.enable()"."""

    device: str
    seconds: dict[str, float]
    rounds: int
    beyond_noise: tuple[str, ...]  # Those whose time differs from that of "jax.jit".
    temporary_bytes: dict[str, int]
    difference: Difference
    shares: dict[str, float]  # Of the time under "jaxgrad.jit", by kind of op.
    gain_with_kernels: float | None  # If overruling the default in favour of kernels was a win.


@dataclass(frozen=True, repr=False)
class Report(Sequence[Row]):
    rows: tuple[Row, ...]  # Those under `jaxgrad.jit`, in the order of the program.
    near_misses: tuple[Finding, ...]
    restated: int  # Equations that became faster plain XLA.
    platform: str
    step: Step | None
    not_run: str | None  # Why there is no step, though one was asked for.

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return layout.as_text(summary.blocks(self))

    def _repr_html_(self) -> str:
        return layout.as_html(summary.blocks(self))

    def to_dict(self) -> dict[str, Any]:
        """The attributes as plain values, with None for an infinite difference."""

        def plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            finite = {
                key: None if key == "absolute" and value == math.inf else value
                for key, value in fields
            }
            return finite | {key: str(value) for key, value in fields if key == "dtype"}

        def record(value: Any) -> Any:
            return value and dataclasses.asdict(value, dict_factory=plain)

        return {
            "format": FORMAT,
            "platform": self.platform,
            "rows": list(map(record, self.rows)),
            "near_misses": list(map(record, self.near_misses)),
            "restated": self.restated,
            "step": record(self.step),
            "not_run": self.not_run,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1)
