"""Runs a notebook in JupyterLab, in headless Chromium. PGWORLD_SCREENSHOTS names a folder for pictures."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time

import pytest

CELLS = [
    "%load_ext pgworld\n%world 4",
    "%%ranks\nx = torch.arange(4.0).view(2, 2) * rank\nprint('before', x.sum().item())\n"
    "dist.all_reduce(x)\nprint('after', x.sum().item())\nx + rank",
    """%%ranks\nmarkup = '<img src=x onerror="window.injected = 1"> $a$'\nprint(markup)\nmarkup""",
    "%%ranks\nimport time, tqdm\nfor step in tqdm.trange(3):\n    time.sleep(0.1)\nprint('trained')",
    "%%ranks 0,1\nimport matplotlib.pyplot as plt\nplt.figure(figsize=(3, 1))\nplt.plot([0, rank, 0]);",
    "%%ranks\nimport pandas\npandas.DataFrame({'half': [rank // 2], 'loss': [0.25]})",
    "%world 64",
    "%%ranks\nprint('ready')\nrank ** 2",
    "%%ranks\nif rank % 2:\n    raise ValueError('odd')\nif rank == 2:\n    {}['key']",
]
CONTRAST = """element => {
    const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).reduce((sum, part) => sum + part / 765, 0);
    let behind = element;
    while (getComputedStyle(behind).backgroundColor.endsWith(', 0)')) behind = behind.parentElement;
    return light(getComputedStyle(element).color) - light(getComputedStyle(behind).backgroundColor);
}"""


@pytest.fixture
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH")
    return path


@pytest.fixture
def notebook_url(tmp_path, chromium):
    import nbformat
    from support.kernel import HOLD_OUTPUT

    cells = [nbformat.v4.new_code_cell(cell) for cell in (f"{CELLS[0]}\n{HOLD_OUTPUT}", *CELLS[1:])]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), tmp_path / "ranks.ipynb")
    folders = ("IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
    env = os.environ | {name: str(tmp_path / f".{name}") for name in folders}
    env.pop("MPLBACKEND", None)
    token = secrets.token_hex()
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        *(f"--IdentityProvider.token=t{token}", "--expose-app-in-browser", "--LabApp.news_url=None"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with subprocess.Popen(command, env=env, cwd=tmp_path) as server:
        try:
            info = tmp_path / ".JUPYTER_RUNTIME_DIR" / f"jpserver-{server.pid}.json"
            while not (info.exists() and info.read_text().rstrip().endswith("}")):
                assert server.poll() is None, "JupyterLab did not start"
                time.sleep(0.1)
            yield f"{json.loads(info.read_text())['url']}lab/tree/ranks.ipynb?token=t{token}"
        finally:
            server.terminate()


def test_a_notebook_in_both_themes(chromium, notebook_url, tmp_path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page(
            viewport={"width": 1100, "height": 2900}
        )
        page.set_default_timeout(120_000)

        def command(name, **arguments):
            page.evaluate(
                "([name, given]) => { jupyterapp.commands.execute(name, given) }", [name, arguments]
            )

        page.goto(notebook_url)
        page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.isReady")
        command("application:toggle-left-area")
        command("notebook:run-all-cells")
        outputs = page.locator(".jp-Cell-outputArea")
        outputs.nth(8).get_by_text("raised on rank 2").wait_for()

        text = outputs.all_inner_texts()
        assert "[rank 3] before 18.0\n[ranks 0-3] after 36.0" in text[1]
        cards = outputs.nth(1).locator(".pgworld-per-rank > div")
        assert cards.count() == 4 and len({card.bounding_box()["y"] for card in cards.all()}) == 1
        assert text[2].count("<img src=x") == 2 and "$a$" in text[2] and not page.evaluate("window.injected")
        assert text[3].count("100%") == 1 and " 0%" not in text[3] and "[ranks 0-3] trained" in text[3]
        assert outputs.nth(4).locator("img").count() == 2
        assert outputs.nth(5).locator("table").count() == 2
        assert "[ranks 0-63] ready" in text[7] and outputs.nth(7).bounding_box()["height"] < 400

        folder = os.environ.get("PGWORLD_SCREENSHOTS", tmp_path)
        assert cards.first.locator("pre").evaluate(CONTRAST) < -0.7
        page.screenshot(path=os.path.join(folder, "light.png"))
        command("apputils:change-theme", theme="JupyterLab Dark")
        page.wait_for_selector("body[data-jp-theme-light=false]", state="attached")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        assert cards.first.locator("pre").evaluate(CONTRAST) > 0.7
        page.screenshot(path=os.path.join(folder, "dark.png"))
