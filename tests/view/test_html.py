import io

import numpy as np
import pytest
from matplotlib.image import imread

import statetree as st
from tests.browser import chromium

HOSTILE = [
    "<script>document.title='ran'</script>",
    "<img src=x onerror=document.title=1>",
    '"><h1 onmouseover="x">',
    "</style></details><h1>",
    "&lt; $x$",
]


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        yield browser.new_page(viewport={"width": 800, "height": 500}, offline=True)


def show(page, *things, theme="color:#111;background:#fff"):
    html = "".join(thing._repr_html_() for thing in things)
    page.set_content(f'<!doctype html><body style="{theme}">{html}</body>')


@pytest.fixture
def checkpoint(path):
    names = [f"layers.{i}.{part}.{j}w" for i in range(12) for part in "ab" for j in range(30)]
    model = {name: np.zeros((5, 10), "float32") for name in names} | {"head": np.zeros(3)}
    st.save({"model": model, "step": 7}, path, metadata={"job": "demo"}, layout="packed")
    return st.open(path)


def test_a_click_expands_a_node(page, checkpoint):
    show(page, checkpoint)
    leaf = page.get_by_title("layers.0.b.29w")
    assert "721 arrays, 144 kB" in page.inner_text("summary") and not leaf.is_visible()
    assert page.locator("summary", has_text="layers.{0-11}").inner_text().split("\n")[1:] == [
        "12 alike",
        "144 kB",
        "36K params",
    ]
    page.get_by_title("layers.0.b", exact=True).click()
    assert leaf.locator("..").inner_text().split("\n") == [
        "29w",
        "float32[5, 10]",
        "200 B",
        "50 params",
    ]
    assert "'demo'" in page.inner_text("body") and not page.locator("script, link, img").count()


@pytest.mark.parametrize(
    "theme, is_dark", [("color:#111;background:#fff", False), ("color:#eee;background:#111", True)]
)
def test_the_text_stands_out_in_light_and_dark_themes(page, checkpoint, theme, is_dark):
    show(page, checkpoint, theme=theme)
    for part in ("b", "i", "small"):
        shot = page.locator("p", has_text="head").locator(part).last.screenshot()
        grey = imread(io.BytesIO(shot))[..., :3].mean(-1)
        assert (np.median(grey) < 0.5) == is_dark and np.ptp(grey) > 0.4


def test_hostile_names_and_values_stay_text(page, tmp_path):
    tree = {f"{name}.{name}": np.ones(2) for name in HOSTILE} | {
        "v": dict(zip("abcde", HOSTILE, strict=True))
    }
    where = tmp_path / "<h1>"
    st.save(tree, where, metadata={HOSTILE[0]: HOSTILE[1]})
    spec = st.Spec((4,), "int8", st.NamedSharding(st.Mesh({HOSTILE[1]: 2}), st.P(HOSTILE[1])))
    for thing in (
        st.open(where),
        st.stats(where),
        st.diff(where, {}),
        st.ModelState({"s": spec}),
        spec,
    ):
        show(page, thing)
        assert page.title() == "" and not page.locator("script, img, h1, [onmouseover]").count()
        assert "<img src=x onerror=document" in page.text_content("body")
    show(page, st.open(where))
    assert all(name in page.text_content("body") for name in HOSTILE)


def test_a_spec_draws_each_ranks_box_where_it_lies(page):
    sharding = st.NamedSharding(st.Mesh({"copy": 2, "dp": 2, "tp": 3}), st.P("dp", "tp"))
    show(page, st.Spec((10, 8), "float32", sharding))
    box = page.get_by_title("ranks 5, 11: [5:10, 6:8]")
    inner, outer = box.bounding_box(), box.locator("..").bounding_box()
    place = [(inner[at] - outer[at]) / outer[n] for at, n in (("x", "width"), ("y", "height"))]
    assert [*place, inner["width"] / outer["width"]] == pytest.approx([0.75, 0.5, 0.25], abs=0.01)
    assert page.locator("[title]").count() == 6 and "5, 11" in box.inner_text()


def test_flat_deep_and_huge_shardings_are_drawn_in_little_html():
    flat = st.Spec((3, 4), "int8", st.FlatSharding(st.Mesh({"dp": 2}), 8, 3))._repr_html_()
    assert "rank 0: [0:5]" in flat and "rank 1: [5:12]" in flat
    mesh = st.Mesh(dict.fromkeys("abc", 2))
    deep = st.Spec((2, 2, 2), "int8", st.NamedSharding(mesh, st.P(*"abc")))._repr_html_()
    assert deep.count("title=") == 4 and "at index 0 of axis 2" in deep
    huge = st.Spec((1 << 20,), "int8", st.NamedSharding(st.Mesh({"dp": 4096}), st.P("dp")))
    assert len(huge._repr_html_()) < 100_000


@pytest.mark.parametrize(
    "name", ["{i}x.{j}y", pytest.param("layers.{i}.w{j}", marks=pytest.mark.soak)]
)
def test_the_html_stays_small_at_100_000_leaves(name):
    tree = st.ModelState(
        {name.format(i=i, j=j): st.Spec((j,), "int8") for i in range(1000) for j in range(100)}
    )
    html = tree._repr_html_()
    assert len(html) < 300_000 and "100,000 arrays, 4.95 MB" in html
