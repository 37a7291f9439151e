"""The step of `make docs` that runs each notebook, since they are committed without outputs."""

from contextlib import chdir
from pathlib import Path

import plotly.io
import torch
from execnb.shell import CaptureShell
from nbdev.process import Processor

FIGURE, WIDGET = "application/vnd.plotly.v1+json", "application/vnd.jupyter.widget-view+json"


def static(output):
    """An output as a static page can show it. All figures share one copy of plotly.js."""
    data = output.get("data", {})
    if FIGURE in data:
        html = plotly.io.to_html(data[FIGURE], full_html=False, include_plotlyjs="/plotly.min.js", validate=False)
        output["data"] = {"text/html": html}
    elif WIDGET in data:
        output["data"] = {"text/markdown": "*This control is live in JupyterLab: `make lab`.*"}
    return output


class RunCells(Processor):
    """Run the cells that the tests run, and keep what they show."""

    def begin(self):
        plotly.io.renderers.default = "plotly_mimetype"
        self.path, self.shell = Path(self.nb.path_), CaptureShell()
        self.skipped = {"notest"} if torch.cuda.is_available() else {"notest", "gpu"}

    def cell(self, cell):
        flags = cell.directives_
        if cell.cell_type != "code" or self.skipped & flags.keys() or flags.get("eval", "").lower() == "false":
            return
        with chdir(self.path.parent):
            self.shell.cell(cell)
        if self.shell.exc:
            raise RuntimeError(f"{self.path} failed in this cell:\n{cell.source}") from self.shell.exc
        cell.outputs = [static(output) for output in cell.outputs if output.get("name") != "stderr"]

    def end(self):
        self.shell.reset()  # let go of the notebook's models
