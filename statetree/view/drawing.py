"""A picture of a `Spec`: which rank holds which box."""

from html import escape
from itertools import islice

from ..progress import size_text
from ..sharding.box import Box, Shape
from ..sharding.spec import Spec
from ..tree.outline import printable, sharding_text

_REGIONS = 256
_WIDTH, _HEIGHT = 480, 240


def spec_html(spec: Spec, title: str | None = None) -> str:
    """The array as a rectangle, cut into its regions. A flat sharding is drawn as a strip.

    Boxes are plain elements, because notebooks strip SVG from output that they do not trust.
    """
    facts = [title or str(spec), size_text(spec.nbytes), sharding_text(spec.sharding)]
    body = f"<div>{escape(printable(', '.join(filter(None, facts))))}</div>"
    if spec.sharding is not None and spec.shape and spec.size:
        space = spec.sharding.space(spec.shape)
        found = list(islice(spec.sharding.touching(spec.shape, Box.whole(space)), _REGIONS + 1))
        held = {box: spec.sharding.holders(spec.shape, box) for box in found[:_REGIONS]}
        body += _picture(space, held, "the flattened array" if spec.sharding.flat else None)
        body += f"<div>Only the first {_REGIONS} boxes are drawn.</div>" * (len(found) > _REGIONS)
    style = "font:12px/1.7 ui-monospace,monospace"
    return f'<div class="st-spec tex2jax_ignore mathjax_ignore" style="{style}">{body}</div>'


def _picture(space: Shape, held: dict[Box, tuple[int, ...]], caption: str | None) -> str:
    cut = [a for a, n in enumerate(space) if any(box.shape[a] < n for box in held)]
    axes = sorted([*cut, *(a for a in range(len(space)) if a not in cut)][:2])
    if caption is None and len(space) > 2:
        caption = f"axis {axes[0]} down, axis {axes[1]} across"
        if rest := cut[2:]:
            caption += f", at index 0 of axis {' and '.join(map(str, rest))}"
            held = {b: ranks for b, ranks in held.items() if not any(b.offset[a] for a in rest)}
    height = _HEIGHT if len(axes) > 1 else 48
    boxes = "".join(_box(space, axes, height, box, ranks) for box, ranks in held.items())
    frame = f"position:relative;width:{_WIDTH}px;height:{height}px;outline:1px solid #8888"
    return f'<div style="{frame}">{boxes}</div>' + (f"<div>{caption}</div>" if caption else "")


def _box(space: Shape, axes: list[int], height: int, box: Box, ranks: tuple[int, ...]) -> str:
    spans = [(box.offset[a] / space[a], box.shape[a] / space[a]) for a in axes]
    (top, tall), (left, wide) = spans if len(spans) > 1 else [(0.0, 1.0), *spans]
    listed = ", ".join(map(str, ranks if len(ranks) < 6 else (*ranks[:2], "...", ranks[-1])))
    who = f"rank{'s' * (len(ranks) > 1)} {listed}"
    room = wide * _WIDTH / 7.5 if tall * height >= 13 else 0  # in characters
    label = next((text for text in (f"{who}: {box}", who, listed) if len(text) <= room), "")
    style = (
        f"position:absolute;top:{top:.3%};left:{left:.3%};height:{tall:.3%};width:{wide:.3%};"
        f"background:hsla({ranks[0] * 137.5 % 360:.0f},70%,55%,.35);box-shadow:0 0 0 .5px #888;"
        "display:flex;align-items:center;justify-content:center;white-space:nowrap"
    )
    return f'<div title="{who}: {box}" style="{style}">{label}</div>'
