"""Draws whole models beside their peers, and each family's share of the memory limit."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from bench.report import LARGE_BYTES, Row, by_family, mean_speedup, speedup

_BARS = {
    "kernel": ("jaxgrad", "#1b6ac9"),
    "jnp": ("XLA", "#7d8590"),
    "torch": ("PyTorch", "#e0a458"),
}


_MODEL_BARS = {
    "enable": ("jaxgrad.enable()", "#0b3d7a"),
    "jaxgrad.jit": ("jaxgrad.jit", "#4a90e2"),
    "torch": _BARS["torch"],
}


def draw_models(rows: Sequence[Row], title: str, path: Path) -> None:
    """Training steps. Each bar starts at `jax.jit`, and one that is slower points down."""
    steps = [row for row in rows if row["pass"] == "training"]
    steps.sort(key=lambda row: row["seconds"]["jaxgrad.jit"] / row["seconds"]["jax.jit"])
    figure = Figure(figsize=(max(6, 0.62 * len(steps)), 3.6), layout="constrained")
    axes = figure.subplots()
    for slot, name in enumerate(("jaxgrad.jit", "enable", "torch")):
        gains = {i: g for i, row in enumerate(steps) if (g := speedup(row, name, "jax.jit"))}
        if gains:
            label, colour = _MODEL_BARS[name]
            places, heights = [i + 0.3 * (slot - 1) for i in gains], [g - 1 for g in gains.values()]
            bars = axes.bar(places, heights, 0.28, bottom=1, label=label, color=colour)
            axes.bar_label(bars, [f"{g:.{int(g < 9.95)}f}" for g in gains.values()], fontsize=7)
    axes.axhline(1, color=_BARS["jnp"][1], label="jax.jit")
    axes.set(yscale="log", ylabel="training speed over jax.jit")
    axes.set_ylim(axes.get_ylim()[0] * 0.85, axes.get_ylim()[1] * 1.1)
    axes.yaxis.set(
        major_locator=LogLocator(2), major_formatter="{x:g}×", minor_locator=NullLocator()
    )
    names = [row["case"] for row in steps]
    axes.set_xticks(range(len(steps)), names, fontsize=8, rotation=25, ha="right")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=4, loc="upper right")
    figure.suptitle(title, fontsize=7, wrap=True)
    figure.savefig(path, dpi=120)


def draw_ops(rows: Sequence[Row], title: str, path: Path) -> None:
    """The main shapes, or all of them where there are none, as when they were drawn."""
    large = [row for row in rows if row["bytes"] > LARGE_BYTES and "limit" in row["seconds"]]
    families = by_family([row for row in large if not row["extra"]] or large)
    figure = Figure(figsize=(8, 1.2 + 0.5 * len(families)), layout="constrained")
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
