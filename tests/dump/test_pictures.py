import json
import shutil
import subprocess
from html.parser import HTMLParser
from itertools import combinations
from xml.etree import ElementTree

import pytest

from neurun_py.dump import diagram, dot, layers, page
from neurun_py.ir import ops
from neurun_py.program import build_program
from support.commands import DIGITS, MIXED, neurun
from support.ir_graphs import Net, stand_ins

HOSTILE = ("<script>", '"; a: b', "</script><img src=x>", "\\N &lt; \\", "$title\n<!--")


def program(blocks, names=()):
    """Blocks of two branches and a residual, on alternating backends."""
    net = Net()
    x = net.input(1, 4, 4, 2)
    for _ in range(blocks):
        x = net(ops.Add(), net(ops.Mul(), net.conv(x), net(ops.Tanh(), net.conv(x))), x)
    for name in names:
        x = net(ops.Abs(), x, name=name)
    config = {"backends": ["cpu"], "ops": {"Conv2D": "acl_like"}, "optimize": False}
    return build_program(net.done(x), config, stand_ins())


def installed(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"{names[0]} is not installed")


class Elements(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.found = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.found.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_data(self, data):
        if self.found:
            self.found[-1]["text"] += data.strip()

    def texts(self, **wanted):
        return [element["text"] for element in self.found if wanted.items() <= element.items()]


def test_graphviz_draws_names_as_text():
    source = dot.render(program(1, HOSTILE))
    svg = subprocess.run([installed("dot"), "-Tsvg"], input=source, capture_output=True, text=True, check=True).stdout
    texts = [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]
    assert all(f"{5 + index} {name}".replace("\n", "\\n") in texts for index, name in enumerate(HOSTILE))
    assert "Permute(NHWC to NCHW)" in texts and "acl_like, NCHW" in texts


def test_the_boxes_of_500_nodes_do_not_overlap_and_edges_run_downward():
    boxes = diagram.boxes(program(100))
    spots = layers.arrange(boxes)
    assert {spot.box for spot in spots} - {None} == set(boxes)
    assert all(above.layer == spot.layer - 1 for spot in spots for above in spot.above)
    for a, b in combinations(spots, 2):
        assert a.layer != b.layer or abs(a.x - b.x) > (a.width + b.width) / 2
    assert max(spot.x for spot in spots) < 4 * layers.BOX_WIDTH


def test_the_page_needs_no_other_file_and_shows_measured_times():
    elements = Elements(neurun("dump", DIGITS, "--config", MIXED, "--format", "html", "--profile"))
    assert not [element for element in elements.found if {"src", "href"} & set(element)]
    details = json.loads(elements.texts(id="data")[0])["details"]
    rows = dict(next(step for step in details.values() if step["title"].startswith("Conv2D"))["rows"])
    assert "ops: Conv2D" in rows["Reason"] and "measured" in rows["Cost"] and rows["Runs on"] == "acl_like, NCHW"


def test_in_a_browser_the_script_runs_and_names_stay_text(tmp_path):
    browser = installed("chromium", "chromium-browser", "google-chrome")
    large = program(100, HOSTILE)
    steps = large.plan.steps
    slowest = next(number for number, step in enumerate(steps) if HOSTILE[2] in str(step.node))
    (tmp_path / "plan.html").write_text(page.render(large, [1 + (n == slowest) for n in range(len(steps))]), "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = [browser, *flags, f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "plan.html").as_uri()]
    elements = Elements(subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout)
    assert elements.texts(id="selected") == [f"Step {slowest}: Abs"]
    assert f'502 "{HOSTILE[2]}"' in elements.texts(tag="dd")
    assert len(elements.texts(tag="script")) == 2 and not elements.texts(tag="img")
    assert {"500 <script>", '501 "; a: b'} <= set(elements.texts(tag="text"))
    assert len(elements.texts(tag="g")) == len(steps) + 2
