"""Turns samples into the tables and the chart of docs/performance.md."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from .measure import Sample, Samples, median

PAGE = Path(__file__).parent.parent / "docs/performance.md"
README = PAGE.parent.parent / "README.md"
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


def missed_targets(targets: Iterable[Target]) -> str:
    missed = [text for text, met in targets if not met]
    return f"\n**Missed:** {'; '.join(missed)}.\n" if missed else "\nAll targets met.\n"


def best_dcp(found: Samples, phase: str) -> str:
    names = [name for name in found if name.startswith("DCP") and phase in found[name]]
    return min(names, key=lambda name: median(found[name][phase]))


def headline(title: str, found: Samples, rows: Mapping[str, str], targets: list[Target]) -> str:
    """A table with a row for each phase: statetree, DCP's best setting, and the baseline."""
    lines = []
    for label, phase in rows.items():
        dcp = best_dcp(found, phase)
        (base,) = (n for n in found if phase in found[n] and not n.startswith((OURS, "DCP")))
        ours, theirs, least = (_cell(x, x) for x in (found[n][phase] for n in (OURS, dcp, base)))
        setting = dcp.partition(", ")[2] or "default"
        speed_up = f"{ratio(found, phase, dcp):.2f}×"
        lines.append([label, ours, f"{theirs} ({setting})", speed_up, f"{least} ({base})"])
    head = [title, OURS, "DCP at its best", "Speed-up", "Baseline"]
    return table(head, lines) + missed_targets(targets)


def publish(name: str, text: str) -> None:
    """Replace the page's block for `name`, and bring the chart and the README up to date."""
    block = rf"(?s)(?<=<!-- {re.escape(name)} -->\n).*?(?=<!-- end -->)"
    PAGE.write_text(re.sub(block, lambda _: text, PAGE.read_text(), count=1))
    blocks = "".join(re.findall(r"(?s)<!-- speed-.*?<!-- end -->", PAGE.read_text()))
    rows = re.findall(r"(?m)^\| ([^|]+) \|[^|]+\|[^|]+\| ([\d.]+)× \|", blocks)
    speed_ups = {label: float(times) for label, times in rows}
    readme = README.read_text()
    for label, times in speed_ups.items():
        row = rf"(?m)^\| {re.escape(label)} \|.*"
        readme = re.sub(row, f"| {label} | {times:.1f}× |", readme)
    README.write_text(readme)
    _chart(speed_ups)


def _chart(speed_ups: Mapping[str, float]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.6 + 0.28 * len(speed_ups)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speed_ups), list(speed_ups.values()), color="#1f6feb")
    axes.bar_label(bars, fmt="%.2f×", padding=3)
    axes.axvline(1, color="#9aa4af", linestyle="--")
    axes.set(xticks=[], xmargin=0.1, xlabel="Speed-up over DCP at its best (dashed line)")
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})
