import io
import itertools
import re
import signal

import torch

from tests.examples.running import EXAMPLES, run_python
from tests.forks import as_main, run_forked
from tests.paimon_tables import append, catalog_at

SCRIPT = EXAMPLES / "train_windows.py"


def kill_while_saving(*arguments):
    """Runs the script unchanged, and kills it when it has written half of its fourth checkpoint."""
    real_save, calls = torch.save, itertools.count(1)

    def save(state, file):
        if next(calls) < 4:
            return real_save(state, file)
        real_save(state, whole := io.BytesIO())
        file.write(whole.getvalue()[: whole.tell() // 2])
        file.flush()
        signal.raise_signal(signal.SIGKILL)

    torch.save = save
    as_main(SCRIPT, *arguments)


def test_a_killed_run_ends_with_the_uninterrupted_weights_though_its_table_grew(tmp_path):
    killed, undisturbed = tmp_path / "killed", tmp_path / "undisturbed"
    warehouse = killed / "warehouse"
    first = run_forked(kill_while_saving, killed, "--epochs=3")
    assert first.returncode == -signal.SIGKILL, first.stdout
    whole = run_forked(as_main, SCRIPT, undisturbed, "--epochs=3", "--workers=0", f"--warehouse={warehouse}")
    assert whole.returncode == 0, whole.stdout

    table = catalog_at(warehouse).get_table("default.frames")
    builder = table.new_read_builder()
    rows = builder.new_read().to_arrow(builder.new_scan().plan().splits())[:100]
    append(table, rows.set_column(0, "episode_index", [[1000] * len(rows)]))
    resumed_output = run_python(SCRIPT, killed, "--epochs=3", "--workers=1")

    assert resumed_output.startswith("Resuming at step 75.")
    found, expected = (torch.load(folder / "checkpoint.pt", weights_only=True) for folder in (killed, undisturbed))
    assert found["loader"] == expected["loader"]
    assert found["loader"]["epoch"] == 3
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=0)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", whole.stdout)]
    assert losses[-1] < 0.1, "Predicting zeros gives 0.5."
