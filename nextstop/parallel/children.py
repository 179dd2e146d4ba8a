"""Child processes that get their task through a file, and never outlive their parent."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from pydantic import ConfigDict

from datamodules.options import Options
from nextstop.parallel.memory import tune_process
from nextstop.plugins import load_plugins
from nextstop.specs import register_kinds
from zoo.devices import accelerator

ROOT = Path(__file__).resolve().parents[2]
TASK_FILE = "task.json"
LAUNCHER_VARIABLES = ("TORCHELASTIC_", "SLURM_", "GROUP_", "ROLE_")
"""Prefixes of the variables of torchrun and srun, which a child does not inherit."""


class ChildTask(Options):
    """What a child process is told, through a file in the folder that it is started with."""

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")  # a budget may be infinite

    plugins: list[Path]

    def save(self, folder: Path) -> None:
        (folder / TASK_FILE).write_text(self.model_dump_json(), "utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Reads the task. Its plugins are imported first, since they may define its kinds of model."""
        fields = json.loads((folder / TASK_FILE).read_bytes())
        load_plugins(fields["plugins"])
        register_kinds()
        return cls(**fields)


@contextmanager
def child_process(
    module: str, folder: Path, variables: dict[str, str], stdout: int | None = None
) -> Iterator[subprocess.Popen]:
    """Runs `python -m module folder`, and kills it when the block ends. The module must call `become_child` first."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
    environment |= variables
    if accelerator() == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = "-1"
    import_path = [str(ROOT)]
    if os.environ.get("PYTHONPATH"):
        import_path.append(os.environ["PYTHONPATH"])
    environment["PYTHONPATH"] = os.pathsep.join(import_path)
    # -P keeps the working folder, which may have a `datamodules` of its own, off the import path.
    command = [sys.executable, "-P", "-m", module, str(folder)]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=stdout, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def become_child() -> None:
    """Ends this process when its standard input closes, so that it never outlives its parent, even after a kill."""

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    tune_process()
