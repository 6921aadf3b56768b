import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.scripts import ROOT


def test_the_loss_spike_guide_prints_what_it_shows(tmp_path):
    commands = []
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guides/loss_spike.md").read_text(), re.DOTALL):
        if kind == "python":
            # A second block for a file redefines a function of the first.
            with (tmp_path / block.split()[1]).open("a") as file:
                file.write(block)
            continue
        for command, shown in re.findall(r"^\$ (.*)\n([^$]*)", block, re.MULTILINE):
            program, *arguments = shlex.split(command)
            result = subprocess.run(
                [Path(sys.executable).with_name(program), *arguments],
                cwd=tmp_path,
                env=os.environ | {"COLUMNS": "100", "PYTHONUTF8": "1"},
                capture_output=True,
                encoding="utf-8",
            )
            assert (result.stdout.split(), result.stderr) == (shown.split(), "")
            commands.append(arguments[0])
    assert commands == ["train.py", "replay", "blame.py", "locate", "train.py", "diff"]
    assert (tmp_path / "batch.png").exists()
