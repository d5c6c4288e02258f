"""The report in headless Chromium: `make browser`."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import refold
from refold import mx
from refold.report.findings import Findings
from refold.report.page import render

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1200,1500",
    *["--no-sandbox"] * (os.geteuid() == 0),
]

# Uses the page as a reader would, and leaves what it saw in the title.
READER = """<script>
function mouse(type, x, y) {
  const { left, top } = $("arena").getBoundingClientRect();
  const at = { clientX: left + x, clientY: top + y, bubbles: true };
  $("arena").dispatchEvent(new MouseEvent(type, at));
}
function coloured(id) {
  const { width, height } = $(id);
  const { data } = $(id).getContext("2d").getImageData(0, 0, width, height);
  let count = 0;
  for (let at = 0; at < data.length; at += 4) count += Math.abs(data[at] - data[at + 2]) > 80;
  return count / (width * height);
}
const seen = { timeline: coloured("timeline"), arena: coloured("arena"), curve: coloured("curve") };
const area = (x) => x.size * (starts[x.stop] - starts[x.start]);
const tensor = placed.reduce((a, b) => (area(a) >= area(b) ? a : b)), { plot } = charts.arena;
const x = plot.x((starts[tensor.start] + starts[tensor.stop]) / 2);
mouse("mousemove", x, plot.y(tensor.offset + tensor.size / 2));
Object.assign(seen, { pointed: tensor.name, tip: $("tip").firstChild.textContent });
mouse("mousedown", x - 50, 99); mouse("mousemove", x + 50, 99); mouse("mouseup", x + 50, 99);
seen.zoom = whole.time[1] / (view.time[1] - view.time[0]);
$("reset").click();
seen.reset = view === whole;
seen.images = document.images.length;
seen.overflows = document.documentElement.scrollWidth > innerWidth;
document.title = JSON.stringify(seen);
</script>"""


def read(plan, folder):
    browser = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert browser, "install chromium, or name the browser in CHROMIUM"
    page = folder / "page.html"
    page.write_text(render(Findings(plan), "test", "") + READER, "utf-8")
    command = [
        browser,
        *FLAGS,
        f"--user-data-dir={folder / 'profile'}",
        "--dump-dom",
        page.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))


@pytest.mark.parametrize(
    ("layers", "memory", "name"),
    [(24, "sublinear", "</script><img src=x>"), (24, "1MiB", "x" * 300), (7000, "keep", "fc")],
    ids=["markup in names", "long names in a loop", "20,000 kernels"],
)
def test_the_page_draws_names_and_zooms(layers, memory, name, tmp_path, monkeypatch):
    monkeypatch.setenv("REFOLD_CACHE", "")
    x = mx.sym.Variable("data")
    for layer in range(layers):
        x = mx.sym.FullyConnected(x, num_hidden=32, no_bias=True, name=f"{name}{layer}")
        x = mx.sym.tanh(x, name=f"{name}{layer}_tanh")
    with refold.options(memory=memory):
        plan = x.plan(joint=True, data=(1024, 32))
    assert len(plan.steps) > 20_000 or layers < 7000
    seen = read(plan, tmp_path)
    assert seen["timeline"] > 0.01
    assert seen["arena"] > 0.1
    assert seen["curve"] > 0
    assert seen["tip"].startswith(name)
    assert seen["tip"] == seen["pointed"] or layers == 7000  # where many share a pixel
    assert seen["zoom"] > 5
    assert seen["reset"]
    assert not seen["images"]
    assert not seen["overflows"]
