"""Remakes the images beside this file. It needs the `dev` extra, and Chromium on the path."""

import re
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from PIL import Image
from playwright.sync_api import sync_playwright
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

import pgworld

HERE = Path(__file__).parent


def pipeline(schedule):
    rank, x = dist.get_rank(), torch.randn(768, 512)
    stage = PipelineStage(torch.nn.Linear(512, 512), rank, 4, torch.device("cpu"))
    steps = schedule(stage, n_microbatches=6, loss_fn=torch.nn.functional.mse_loss)
    traces = []
    for _ in range(40):
        with pgworld.tracing() as trace:
            steps.step(x) if rank == 0 else steps.step(target=x)
        traces.append(trace)
    return min(traces, key=lambda trace: sum(trace.worked.values()))  # The step that was disturbed least.


def from_the_manual():
    """The pictures that the examples of pictures.md show, by title."""
    shown = {}

    def keep(*args, **options):
        picture = pgworld.pictures.draw(*args, **options)
        return shown.setdefault(picture.title.split()[0], picture)

    pgworld.show, namespace = keep, {}
    for example in re.findall(r"```python\n(.*?)```", (HERE.parent / "pictures.md").read_text(), re.S):
        exec(compile(example, "example.py", "exec"), namespace)
    return shown


def main():
    with pgworld.World(4, threads=1) as world:
        traces = {"GPipe": world.run(pipeline, ScheduleGPipe), "1F1B": world.run(pipeline, Schedule1F1B)}
    pgworld.show(traces, smooth=True, title="Two pipeline schedules").save(HERE / "pipelines.png")
    shown = from_the_manual()
    shown["Memory"].save(HERE / "memory.png")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            device_scale_factor=1.5
        )
        for name, title in (("shards", "DTensor"), ("collective", "all_to_all_single")):
            frame = "display:inline-block;padding:8px 14px;font:14px sans-serif"
            page.set_content(f"<!doctype html><main style='{frame}'>{shown[title].html}</main>")
            page.locator("main").screenshot(path=HERE / f"{name}.png")
    for name in ("shards", "collective"):
        path = HERE / f"{name}.png"
        Image.open(path).convert("RGB").quantize(128, dither=Image.Dither.NONE).save(path, optimize=True)


if __name__ == "__main__":
    main()
