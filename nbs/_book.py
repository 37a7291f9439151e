"""The step of `make docs` that runs each notebook, since they are committed without outputs."""

import atexit
import gc
import io
import multiprocessing
import os
import re
from contextlib import chdir, redirect_stdout
from pathlib import Path

import plotly.io
import torch
from _stand_ins import STAND_INS
from execnb.shell import CaptureShell
from ipywidgets import widget_serialization
from nbdev.process import Processor

FIGURE, WIDGET = "application/vnd.plotly.v1+json", "application/vnd.jupyter.widget-view+json"
LOCAL_LINK = re.compile(r"\]\(([\w./-]+\.(?:ipynb|png))[#)]")


def take_own_cores():
    """The pool's threads spin while they wait for each other, so two notebooks that share cores crawl."""
    jobs, worker = int(os.environ.get("DOCS_JOBS", 1)), multiprocessing.current_process().name.rpartition("-")[2]
    if jobs > 1 and worker.isdigit() and hasattr(os, "sched_setaffinity"):
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, own := cpus[int(worker) % jobs :: jobs] or cpus)
        torch.set_num_threads(len(own))


take_own_cores()
gc.freeze()  # each load collects garbage, and need not search the libraries
atexit.register(gc.unfreeze)  # or triton would report leaks


def as_html(figure):
    """All figures share one copy of plotly.js."""
    return plotly.io.to_html(figure, full_html=False, include_plotlyjs="/plotly.min.js", validate=False)


def show(output, html):
    """As a raw block of Markdown. For an output of HTML, Quarto would load jQuery and RequireJS from the web."""
    output["data"] = {"text/markdown": f"\n``````{{=html}}\n{html}\n``````\n"}


def kind(value):
    return type(value).__name__


def replace_widget(output, widget):
    if kind(widget) not in STAND_INS:
        raise RuntimeError(f"A {kind(widget)} has no figure to stand in for it. Add one to nbs/_stand_ins.py.")
    figure, caption = STAND_INS[kind(widget)](widget)
    note = f'<p class="stand-in">{caption} The widget itself is live in JupyterLab: <code>make lab</code>.</p>'
    show(output, note + as_html(figure))


class RunCells(Processor):
    """Run the cells that the tests run, and keep what they show. A failing cell or a dead link stops the build."""

    def begin(self):
        plotly.io.renderers.default = "plotly_mimetype"
        self.path, self.shell, self.widgets = Path(self.nb.path_), CaptureShell(), []
        self.skipped = {"notest"} if torch.cuda.is_available() else {"notest", "gpu"}

    def cell(self, cell):
        flags = cell.directives_
        if cell.cell_type == "markdown":
            for target in LOCAL_LINK.findall(cell.source):
                if not (self.path.parent / target).exists():
                    raise RuntimeError(f"{self.path} links to {target}, which is not there.")
        if cell.cell_type != "code" or self.skipped & flags.keys() or flags.get("eval", "").lower() == "false":
            return
        with chdir(self.path.parent), redirect_stdout(io.StringIO()):  # execnb shows some results a second time
            self.shell.cell(cell)
        if error := self.shell.exc:
            raise RuntimeError(f"{self.path} failed with {error!r} in this cell:\n{cell.source}") from error
        cell.outputs = [output for output in cell.outputs if output.get("data") or output.get("name") == "stdout"]
        for output in cell.outputs:
            self.make_static(output)

    def make_static(self, output):
        data = output.get("data", {})
        if FIGURE in data:
            show(output, as_html(data[FIGURE]))
        elif "text/html" in data:
            show(output, "".join(data["text/html"]))
        elif WIDGET in data:
            widget = widget_serialization["from_json"](f"IPY_MODEL_{data[WIDGET]['model_id']}", None)
            self.widgets.append((output, widget))
            if kind(widget) != "LiveFigure":  # which later cells may still draw on
                replace_widget(output, widget)

    def end(self):
        for output, widget in self.widgets:
            if kind(widget) == "LiveFigure":
                replace_widget(output, widget)
        for each in [*(widget for _, widget in self.widgets), *self.shell.user_ns.values()]:
            if kind(each) in ("Dashboard", "Engine"):  # the next notebook runs in this process too
                each.close()
        self.shell.reset()
        gc.freeze()  # what is left is libraries, which the next notebook's collections need not search
