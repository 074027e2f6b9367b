"""Draws each family's share of the memory limit, for jaxgrad and its peers."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bench.report import LARGE_BYTES, Row, by_family, mean_speedup

_BARS = {
    "kernel": ("jaxgrad", "#1b6ac9"),
    "jnp": ("XLA", "#7d8590"),
    "torch": ("PyTorch", "#e0a458"),
}


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    families = by_family([row for row in rows if row["bytes"] > LARGE_BYTES and not row["extra"]])
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, direction in zip(panels, ("forward", "backward"), strict=True):
        for slot, (name, (label, colour)) in enumerate(_BARS.items()):
            passes = (
                [row for row in group if row["pass"] == direction] for group in families.values()
            )
            shares = {
                i: 100 * s
                for i, group in enumerate(passes)
                if (s := mean_speedup(group, name, "limit"))
            }
            if shares:
                bars = axes.barh(
                    [i + 0.28 * (slot - 1) for i in shares],
                    list(shares.values()),
                    0.26,
                    label=label,
                    color=colour,
                )
                axes.bar_label(bars, fmt="%.0f%%", padding=2, fontsize=8)
        axes.set(title=direction, xlim=(0, 120), xlabel="share of the memory limit (%)")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(families)), [family for family, _ in families])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(title, fontsize=7, wrap=True)
    figure.savefig(path, dpi=120)
