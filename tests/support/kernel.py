"""Drives a real ipykernel, and keeps a cell's outputs as a front end would."""

import contextlib
import os
import pathlib
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field

import zmq
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

PATIENCE = 120
RELEASES = {
    "ipykernel7": (),
    "ipykernel6": ("ipykernel==6.31.0", "ipython==8.39.0", "nest-asyncio"),
    "colab": ("ipykernel==6.17.1", "ipython==7.34.0", "nest-asyncio", "backcall", "pickleshare"),
}
HOLD_OUTPUT = f"""from pgworld.notebook import merging
waits = [name for name in vars(merging) if name.endswith("_SECONDS")]
vars(merging).setdefault("usual", {{name: getattr(merging, name) for name in waits}})
vars(merging).update(dict.fromkeys(waits, {PATIENCE}))"""
_IDLE = {"execution_state": "idle"}


def install_release(name, cache):
    """A folder with the packages of one of `RELEASES`, fetched once."""
    if not RELEASES[name]:
        return None
    folder = cache / "-".join(RELEASES[name][:2]).replace("==", "")
    if not folder.exists():
        draft = tempfile.mkdtemp(dir=cache)
        # pgworld takes code outside a folder of this name for the user's own.
        target = os.path.join(draft, "site-packages")
        command = [
            sys.executable,
            "-m",
            "uv",
            "pip",
            "install",
            "-qp",
            sys.executable,
            "--no-deps",
            "--target",
            target,
        ]
        subprocess.run([*command, *RELEASES[name]], check=True)
        with contextlib.suppress(OSError):  # Another worker was first.
            os.rename(draft, folder)
    return folder / "site-packages"


def without_colour(text):
    return re.sub(r"\x1b\[[\d;]*m", "", text)


@dataclass
class Cell:
    id: str
    messages: list = field(default_factory=list)
    prompts: list = field(default_factory=list)
    reply: dict | None = None

    def contents(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def stream(self, name):
        return without_colour("".join(c["text"] for c in self.contents("stream") if c["name"] == name))

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def displays(self):
        """Each display as its last update left it, without those that were emptied."""
        shown = {}
        for index, content in enumerate(self.contents("display_data", "update_display_data")):
            shown[content.get("transient", {}).get("display_id", index)] = content["data"]
        return [data for data in shown.values() if data]

    @property
    def result(self):
        return next((content["data"] for content in self.contents("execute_result")), None)

    @property
    def value(self):
        return self.result and self.result["text/plain"]

    @property
    def traceback(self):
        return without_colour("\n".join(line for c in self.contents("error") for line in c["traceback"]))

    @property
    def error(self):
        return self.reply.get("ename")


class Kernel:
    """`packages` is a folder whose ipykernel and IPython take the place of the installed ones."""

    def __init__(self, packages=None, environment=None, stderr=None):
        self._folder = tempfile.TemporaryDirectory()
        env = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
        env |= {"IPYTHONDIR": self._folder.name, **(environment or {})}
        if packages:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages), env.get("PYTHONPATH")]))
        self.folder = pathlib.Path(self._folder.name)
        """The kernel's working directory."""
        self.manager = KernelManager(connection_file=os.path.join(self._folder.name, "kernel.json"))
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python")
        self.manager.start_kernel(env=env, cwd=self._folder.name, stderr=stderr)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self.strays = []
        """Output that was addressed to another cell than the one running."""

    def run(self, source, answers=(), **options):
        """Run a cell that must succeed."""
        cell = self.attempt(source, answers, **options)
        assert cell.reply["status"] == "ok", cell.traceback or cell.stderr
        return cell

    def attempt(self, source, answers=(), **options):
        return self.finish(self.start(source, **options), answers)

    def start(self, source, **options):
        return Cell(self.client.execute(source, allow_stdin=True, stop_on_error=False, **options))

    def wait(self, cell, until, answers=()):
        answers = list(answers)
        channels = {
            channel.socket: channel for channel in (self.client.iopub_channel, self.client.stdin_channel)
        }
        while not until(cell):
            ready = zmq.select(list(channels), [], [], PATIENCE)[0]
            assert ready, f"the kernel fell silent after {cell.messages[-3:]}"
            message = channels[ready[0]].get_msg()
            if message["parent_header"].get("msg_id") != cell.id:
                if message["msg_type"] != "status":
                    self.strays.append(message)
            elif message["msg_type"] == "input_request":
                cell.prompts.append(message["content"]["prompt"])
                if answers:
                    self.client.input(answers.pop(0))
            else:
                cell.messages.append(message)

    def finish(self, cell, answers=()):
        self.wait(cell, lambda cell: cell.messages and cell.messages[-1]["content"] == _IDLE, answers)
        cell.reply = self._reply(cell.id)
        return cell

    def hold_output(self):
        """Make lines wait for their like however busy this machine is. `release_output` undoes it."""
        self.run(HOLD_OUTPUT)

    def release_output(self):
        self.run("from pgworld.notebook import merging; vars(merging).update(merging.usual)")

    def interrupt(self):
        self.manager.interrupt_kernel()

    def shut_down(self):
        """As a restart does it, but never by force. Returns the exit status."""
        self.client.shutdown(restart=True)
        return self.manager.provisioner.process.wait(PATIENCE)

    def complete(self, source):
        """The texts that Tab at the end of `source` can make of it."""
        reply = self._reply(self.client.complete(source))
        return [source[: reply["cursor_start"]] + match for match in reply["matches"]]

    def _reply(self, request):
        while (message := self.client.get_shell_msg(timeout=PATIENCE))["parent_header"]["msg_id"] != request:
            pass
        return message["content"]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._folder.cleanup()
