"""The user's function that makes their dataset, loader or planner."""

import importlib
import inspect
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import attrs

from planned_fetch.cli.output import Refusal


@attrs.frozen
class Factory:
    """`module:function` or `file.py:function`. One that has a parameter named `state` is given the checkpoint."""

    reference: str
    state: dict[str, Any] | None = None

    def __call__(self) -> Any:
        where, _, name = self.reference.rpartition(":")
        if not (where and name.isidentifier()):
            raise Refusal(f"A factory is named as module:function or file.py:function, not {self.reference!r}.")
        try:
            function: Any = getattr(_imported(where), name, None)
            if not callable(function):
                raise Refusal(f"{where} has no function {name!r}.")
            return function(state=self.state) if "state" in inspect.signature(function).parameters else function()
        except Refusal:
            raise
        except SystemExit as error:
            raise Refusal(
                f"{self.reference} exited with {error.code}. Keep a script's own work, such as parsing its arguments, "
                'out of the factory and under `if __name__ == "__main__":`.'
            ) from error
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename[0] != "<"]
            own = [frame for frame in frames if frame.filename not in (__file__, importlib.__file__)]
            place = f" at {own[0].filename}:{own[0].lineno}" if own else ""
            raise Refusal(f"{self.reference} raised {type(error).__name__}{place}: {error}") from error


def _imported(where: str) -> Any:
    """By name even for a file, so that worker processes can import its classes too."""
    file = Path(where).absolute() if where.endswith(".py") else None
    if file and not file.is_file():
        raise Refusal(f"There is no file {where}.")
    if (folder := str(file.parent) if file else os.getcwd()) not in sys.path:
        sys.path.insert(0, folder)
    module = importlib.import_module(file.stem if file else where)
    if file and not (module.__file__ and file.samefile(module.__file__)):
        raise Refusal(f"{where} has the name of another module, {module.__name__}. Rename it.")
    return module
