from collections.abc import Mapping, Sequence
from typing import Any

_Buffer = tuple[str, int, Sequence[int]]

FFI_VERSION: tuple[int, int]

def handlers() -> dict[str, dict[str, Any]]: ...
def strategy(
    name: str,
    operands: Sequence[_Buffer],
    results: Sequence[_Buffer],
    attributes: Mapping[str, Sequence[int]],
    /,
) -> str: ...
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
