"""Migrates format 1 of the file of choices, which named a rule by the reason that it gave."""

_IDS = {
    "XLA adds a few channels in one fused loop": "few_channels",
    "XLA adds on one thread": "one_thread",
    "XLA can fuse it with its neighbours": "fuses",
    "XLA computes only the slice that is read": "sliced",
    "XLA copies wide rows well, and can fuse that": "wide_rows",
    "XLA gathers every term of every result": "gathers_terms",
    "XLA gathers rows well, and can fuse that": "gathers",
    "XLA is quicker on narrow rows": "narrow",
    "XLA is quicker where there are few elements for each count": "few_elements",
    "XLA reads dout once for each sum": "two_sums",
    "XLA runs dense convolutions in one and two dimensions well": "dense",
    "XLA scales by a constant in place": "constant",
    "XLA sums quickly only over float32 rows": "not_float32_rows",
    "XLA takes many kernels for a repeat by counts": "many_kernels",
    "XLA visits every element of every window": "visits_windows",
    "XLA would build every message": "builds_messages",
    "XLA would build float32 copies for its sums": "half_precision",
    "XLA would build its terms, and then sum them slowly": "slow_sum",
    "XLA would first widen every row": "widens",
    "XLA's own is much slower": "slow",
    "XLA's plan is already close to the memory limit": "at_the_limit",
    "a factor is in memory already": "factor_in_memory",
    "a kernel would stop XLA from compiling a small loop whole": "small_loop",
    "it is a matrix product, which XLA runs well": "product",
    "it is too small to gain from a kernel": "small",
    "its arrays are in memory anyway": "in_memory",
    "its cotangent is a broadcast, which XLA never builds": "broadcast_cotangent",
    "its cotangent is in memory already": "cotangent_in_memory",
    "most segments are empty": "mostly_empty",
    "the XLA version's cost does not grow with the windows' width": "wide_windows",
}
# The other rules of an op that gave the same reason.
_ALIKE = {
    ("messages_grad", "narrow"): ["narrow_weights"],
    ("multiply_grad", "fuses"): ["no_full_array", "folds"],
}


def rule_ids(op: str, reason: str) -> list[str]:
    """A reason that no rule gave is kept as it is, and as before, fits no op."""
    first = _IDS.get(reason, reason)
    return [first, *_ALIKE.get((op, first), ())]
