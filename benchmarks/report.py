"""Turns samples into the tables and the chart of docs/performance.md."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .measure import Sample, Samples, median

PAGE = Path(__file__).parent.parent / "docs/performance.md"
OURS = "statetree"

Target = tuple[str, bool]  # what was aimed at, and whether it was reached


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] + ["--:"] * (len(head) - 1), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def mib(count: float) -> str:
    return f"{count / (1 << 20):,.0f}"


def ratio(found: Samples, phase: str, name: str, base: str = OURS) -> float:
    """The median time of `name` over that of `base`."""
    return median(found[name][phase]) / median(found[base][phase])


def peak(found: Samples, name: str = OURS) -> int:
    return max(each.memory for samples in found[name].values() for each in samples)


def _cell(samples: list[Sample], base: list[Sample]) -> str:
    middle, seconds = median(samples), [each.seconds for each in samples]
    spread = f" ±{(max(seconds) - min(seconds)) / 2 / middle:.0%}" * (len(seconds) > 1)
    return f"{middle:.3g} s{spread}" if samples is base else f"{middle / median(base):.2f}×{spread}"


def comparison(found: Samples) -> str:
    """The first contender in seconds, and the others as multiples of it."""
    base = next(iter(found.values()))
    rows = []
    for name, phases in found.items():
        samples = [each for phase in phases.values() for each in phase]
        read, written = max(s.read for s in samples), max(s.files for s in samples)
        times = [_cell(phases[phase], base[phase]) for phase in base]
        rows.append([name, *times, mib(peak(found, name)), f"{read / 1e6:,.1f}", f"{written:,}"])
    rounds = len(next(iter(base.values())))
    head = [f"{rounds} round{'s' * (rounds > 1)}", *base, "Extra MiB a rank", "MB read", "Files"]
    used = [i for i in range(len(head)) if any(row[i] not in ("0", "0.0") for row in rows)]
    return table([head[i] for i in used], ([row[i] for i in used] for row in rows))


def verdict(targets: Iterable[Target]) -> str:
    missed = [text for text, met in targets if not met]
    return f"\n**Missed:** {'; '.join(missed)}.\n" if missed else "\nAll targets met.\n"


def publish(name: str, text: str) -> None:
    """Put `text` between the page's two marks for `name`, or after its end if it has none."""
    page, block = PAGE.read_text(), f"<!-- {name} -->\n{text}<!-- end -->\n"
    page, count = re.subn(
        rf"(?s)<!-- {re.escape(name)} -->\n.*?<!-- end -->\n", lambda _: block, page
    )
    PAGE.write_text(page if count else f"{page}\n{block}")


def chart(found: Samples, title: str, phases: Mapping[str, str]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.1), layout="constrained")
    colors = ["#1f6feb" if name.startswith(OURS) else "#9aa4af" for name in found]
    for axes, (phase, label) in zip(
        figure.subplots(1, len(phases), sharey=True), phases.items(), strict=True
    ):
        bars = axes.barh(list(found), [ratio(found, phase, name) for name in found], color=colors)
        axes.bar_label(bars, fmt="%.2f×", padding=3)
        axes.set(title=label, xticks=[], xmargin=0.22)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.supxlabel(f"{title}: time as a multiple of statetree's. Shorter is faster.", size=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})
