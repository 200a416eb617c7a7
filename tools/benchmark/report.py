"""The results as a Markdown table and as a chart."""

from collections.abc import Sequence
from pathlib import Path

from tools.benchmark.measure import Case, Sample

HEADER = (
    "| Work | Contender | Median | Range | shardfmt's speed over it | Peak extra memory | Bytes read |\n"
    "|---|---|--:|--:|--:|--:|--:|"
)


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def _peak(samples: Sequence[Sample], field: str, unit: int, name: str) -> str:
    values = [getattr(sample, field) for sample in samples]
    if None in values:
        return ""
    peak = max(values) / unit
    decimals = 1 if peak < 10 else 0
    return f"{peak:,.{decimals}f} {name}"


def rows(case: Case) -> str:
    lines = []
    for name, samples in case.samples.items():
        times = [sample.seconds for sample in samples]
        compared = "shardfmt" in case.samples and name != "shardfmt"
        cells = [
            "" if lines else case.title + (f" ({case.note})" if case.note else ""),
            name,
            _time(case.median(name)),
            f"{_time(min(times))} to {_time(max(times))}",
            f"{case.median(name) / case.median('shardfmt'):.2f}x" if compared else "",
            _peak(samples, "memory", 1 << 20, "MiB"),
            _peak(samples, "read", 10**6, "MB"),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _best_dcp(case: Case) -> float:
    return min(case.median(name) for name in case.samples if name.startswith("DCP"))


def chart(cases: Sequence[Case], path: Path) -> None:
    from matplotlib.figure import Figure

    compared = [case for case in reversed(cases) if "DCP" in case.samples and "allocator" not in case.title]
    figure = Figure(figsize=(8, 0.36 * len(compared) + 0.9), layout="constrained")
    axes = figure.subplots()
    ratios = [_best_dcp(case) / case.median("shardfmt") for case in compared]
    bars = axes.barh(
        [case.title for case in compared], [ratio - 1 for ratio in ratios], 0.65, left=1, color="#2b6cb0"
    )
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    ticks = [tick for tick in (1, 2, 3, 5, 10, 20, 50) if tick < 1.5 * max(ratios)]
    axes.set(
        xscale="log",
        xlim=(min(0.9, 0.8 * min(ratios)), 1.5 * max(ratios)),
        xlabel="speed over DCP at its best, with checksums on",
    )
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
