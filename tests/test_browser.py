"""The dashboard as a user meets it: in JupyterLab, with a mouse."""

import os

import pytest
from browser import CHROMIUM, PATIENCE_MS, notebook_page, run_cell
from playwright.sync_api import expect

from strata_nb.model.draft import write_small_model

OPEN = """
import time, strata_nb as strata
engine = strata.load("small.gguf", pool_workers=1, spec=1, context=16384, pcie_frac=0.333)
shares = set()  # the first lies between the slider's steps, and showing it must not round it
engine.observers.append(lambda report: shares.add(engine.settings.pcie_frac))
engine.observers.append(lambda report: time.sleep(0.02))  # so that the reply outlasts the test
panel = strata.dashboard(engine, max_tokens=16000, temperature=1, seed=5)
panel
"""
CHECK = """
stats, tokens = panel.reply.stats, panel.reply.tokens
with strata.load("small.gguf", pool_workers=1, context=16384) as untouched:
    expected = untouched.generate([1, 2, 3], len(tokens), temperature=1, seed=5).tokens
print("settings", stats.expert_cache, stats.pcie_frac, sorted(shares))
print("untouched", *expected)
"""
# The last value that each named trace has drawn, and the share of the map that is cached.
DRAWN = """() => {
  const traces = document.querySelector(".js-plotly-plot")._fullData, map = traces.at(-1).z?.flatMap(row => [...row]);
  const lasts = traces.filter(each => each.y?.length).map(each => [each.name, each.y.at(-1)]);
  return { ...Object.fromEntries(lasts.reverse()), cached: map && map.filter(level => level > 0).length / map.length };
}"""


def button(page, text):
    return page.locator("button.jupyter-button", has_text=text)


def drag(page, setting, to):
    """Drag a slider's handle to a part of its length. Past an end is that end."""
    control = page.locator(f".strata-{setting}")
    control.locator(".noUi-handle").hover()
    track = control.locator(".noUi-base").bounding_box()
    page.mouse.down()
    page.mouse.move(track["x"] + to * track["width"], track["y"], steps=4)
    page.mouse.up()


def wait_until_drawn(page, condition):
    page.wait_for_function(f"(drawn => {condition})(({DRAWN})())")


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs chromium on the path")
def test_sliders_move_the_figures_and_not_the_text(tmp_path):
    expect.set_options(timeout=PATIENCE_MS)
    write_small_model(tmp_path / "small.gguf")
    with notebook_page(tmp_path, [OPEN, CHECK, "panel.close(); strata.dashboard()"]) as page:
        run_cell(page, 0)
        page.wait_for_selector(".js-plotly-plot .heatmaplayer, .js-plotly-plot .xtitle")
        button(page, "Start").click()
        tiles = page.locator(".strata-tiles")
        wait_until_drawn(page, "drawn.cached == 0.25 && drawn.VRAM > 0 && drawn.VRAM < 90 && drawn.measured > 0")
        expect(tiles).to_contain_text("tok/s on RTX 5070, predicted")

        drag(page, "pcie_frac", -0.1)
        wait_until_drawn(page, "drawn.link == 0 && drawn.CPU > 0")
        drag(page, "pcie_frac", 1.1)
        wait_until_drawn(page, "drawn.link > 0 && drawn.CPU == 0")
        expect(tiles).to_contain_text("1.00pcie_frac in force")
        drag(page, "expert_cache", 1.1)
        wait_until_drawn(page, "drawn.VRAM == 100 && drawn.cached == 1")
        expect(tiles).to_contain_text("64 of 64")
        expect(page.locator(".js-plotly-plot")).to_contain_text("expert_cache=64")
        page.screenshot(path=tmp_path / "dashboard.png")

        button(page, "Stop").click()
        expect(button(page, "Start")).to_be_enabled()
        shown = page.locator(".strata-text").inner_text().split()
        run_cell(page, 1)
        printed = page.locator(".jp-OutputArea-output", has_text="untouched ")
        settings, untouched = printed.inner_text().strip().splitlines()
        assert settings == "settings 64 1.0 [0.0, 0.333, 1.0]"
        assert len(shown) > 20 and shown == untouched.split()[1:]

        run_cell(page, 2)
        expect(tiles).to_contain_text("best share, predicted")
        page.wait_for_selector(".js-plotly-plot .xtitle")
        wait_until_drawn(page, "drawn.now > 0")
        before = page.evaluate(DRAWN)["now"]
        drag(page, "expert_cache", 0.1)
        wait_until_drawn(page, f"drawn.now < {before}")
        before = page.evaluate(DRAWN)["now"]
        drag(page, "pcie_frac", -0.1)
        wait_until_drawn(page, f"drawn.now < {before}")
        page.screenshot(path=tmp_path / "what-if.png")
