"""JupyterLab on this machine, in a headless Chromium."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import nbformat
from playwright.sync_api import sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
PATIENCE_MS = 120_000


def _serve(folder, stack):
    """Start a server that keeps all its files in `folder` and asks the network for nothing. Return its address."""
    token = secrets.token_hex(16)
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--IdentityProvider.token={token}",
        "--ServerApp.port=0",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    homes = {name: str(folder / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")}
    command = [sys.executable, "-m", "jupyterlab", *options]
    server = subprocess.Popen(command, cwd=folder, env=os.environ | homes, stderr=subprocess.PIPE, text=True)
    stack.callback(server.communicate, timeout=60)
    stack.callback(server.terminate)
    log = ""
    for line in server.stderr:
        if "http://127.0.0.1:" in line and "/lab?" in line:
            return line[line.index("http://") : line.index("/lab?")] + "/doc/tree/test.ipynb?token=" + token
        log += line
    raise RuntimeError(f"JupyterLab did not start:\n{log}")


@contextmanager
def notebook_page(folder, cells):
    """A page that shows a notebook of these cells, with an idle kernel."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)], metadata=kernel)
    nbformat.write(notebook, folder / "test.ipynb")
    with ExitStack() as stack:
        address = _serve(folder, stack)
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=CHROMIUM, args=quiet)
        page = browser.new_page(viewport={"width": 1400, "height": 2000})
        page.set_default_timeout(PATIENCE_MS)
        page.goto(address)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        yield page


def run_cell(page, index):
    page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {index}")
    page.evaluate("jupyterapp.commands.execute('notebook:run-cell').then(() => null)")
