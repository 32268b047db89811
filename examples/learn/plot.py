"""The held-out reward of every run, by step."""

from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLOURS = ["#0072b2", "#d55e00", "#009e73"]  # told apart with any colour vision


def plot(records: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for colour, (way, seeds) in zip(COLOURS, held_out(records).items(), strict=False):
        for rewards in seeds.values():
            axes.plot(list(rewards), list(rewards.values()), color=colour, alpha=0.35, linewidth=1)
        steps = list(seeds[0])
        means = [mean(rewards[step] for rewards in seeds.values()) for step in steps]
        axes.plot(steps, means, color=colour, linewidth=2.5, marker="o", label=way)
    axes.set(xlabel="GRPO step", ylabel="Held-out reward (1 is perfect)")
    axes.set_title("Thick lines are means, and thin lines are single seeds", fontsize=10)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 5]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(title="On an overflow", loc="upper left", frameon=False, alignment="left")
    figure.savefig(path, dpi=130)


def held_out(records: list[dict[str, Any]]) -> dict[str, dict[int, dict[int, float]]]:
    """By way, seed and step."""
    ways: dict[str, dict[int, dict[int, float]]] = {}
    for record in records:
        if "held_out" in record:
            rewards = ways.setdefault(record["way"], {}).setdefault(record["seed"], {})
            rewards[record["step"]] = record["held_out"]
    return ways
