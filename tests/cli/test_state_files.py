import argparse
import json
import os
import pickle
import subprocess
import sys
import warnings
import zipfile
from collections import defaultdict

import numpy as np
import pytest
import torch

from planned_fetch import Mixture, PlannedSampleLoader, Planner
from tests.cli.commands import answer, refusal, run, state_of, written
from tests.datasets import dcp

PLANNER = Planner(1000, global_batch_size=8, seed=7)
STATE = state_of(PLANNER, 130)
TEXT = json.dumps(STATE)
PRETTY = json.dumps(STATE, indent=2, sort_keys=True)


class Touching:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def position_in(path, *options):
    found = answer("inspect", path, *options)
    return found["key"], found["step"], found["epoch"], found["seed"]


def saved_distributed(folder, **others):
    loader = PlannedSampleLoader(range(1000), PLANNER)
    loader.load_state_dict(STATE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp().save({"model": {"weight": torch.ones(3), "step": 5}, "loader": loader, **others}, checkpoint_id=folder)
    return folder


@pytest.mark.parametrize(
    "data",
    [TEXT.encode(), PRETTY.encode("utf-8-sig"), (PRETTY + "\n").replace("\n", "\r\n").encode(), TEXT.encode("utf-16")],
    ids=["plain", "bom", "crlf", "utf-16"],
)
def test_json_as_people_save_it(tmp_path, data):
    (tmp_path / "state").write_bytes(data)
    assert position_in(tmp_path / "state") == (None, 130, 1, 7)


def test_a_state_is_found_beside_settings_with_the_same_names(tmp_path):
    config = {"version": 3, "epoch": 9, "seed": 1, "dataset": "imagenet"}
    path = written(tmp_path / "a.json", {"config": config, "data": [{"train": STATE | {"loss": float("nan")}}]})
    assert position_in(path) == ("data.0.train", 130, 1, 7)


def test_different_states_need_a_key_and_equal_ones_do_not(tmp_path):
    path = written(tmp_path / "a.json", {"train": STATE, "valid": state_of(PLANNER, 2)})
    assert "2 states, under 'train', 'valid'. Choose one with --key" in refusal("inspect", path)
    assert position_in(path, "--key", "valid") == ("valid", 2, 0, 7)
    assert "no state under the key 'test'" in refusal("inspect", path, "--key", "test")
    assert position_in(written(path, {"ranks": [STATE, STATE]})) == ("ranks.0", 130, 1, 7)


def test_a_torch_file_is_read_without_running_what_else_is_in_it(tmp_path):
    loop = []
    loop.append(loop)
    others = [np.random.get_state(), argparse.Namespace(lr=1), defaultdict(list, a=[1]), Touching(tmp_path / "ran")]
    torch.save({"model": torch.nn.Linear(2, 2).state_dict(), "loader": STATE, "rest": [*others, loop]}, tmp_path / "a")
    assert position_in(tmp_path / "a") == ("loader", 130, 1, 7)
    assert not (tmp_path / "ran").exists()


def test_a_changed_byte_in_a_torch_file_is_not_read_as_another_step(tmp_path):
    torch.save(STATE, path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(pickle.BININT1 + bytes([130]), pickle.BININT1 + bytes([131]), 1))
    assert "damaged" in refusal("inspect", path)


def test_of_lightnings_two_states_the_one_that_resumes_is_taken(tmp_path):
    loops = {"fit_loop": {"state_dict": {"combined_loader": [state_of(PLANNER, 131)]}}}
    torch.save({"loops": loops, "planned_fetch": {"loader": STATE, "total_batches": 130}}, tmp_path / "last.ckpt")
    assert position_in(tmp_path / "last.ckpt") == ("planned_fetch.loader", 130, 1, 7)


def test_the_folders_of_transformers_and_accelerate(tmp_path):
    torch.save(STATE, tmp_path / "custom_checkpoint_0.pkl")
    assert position_in(tmp_path) == ("custom_checkpoint_0", 130, 1, 7)
    written(tmp_path / "trainer_state.json", {"global_step": 65, "stateful_callbacks": {"planned_fetch": STATE}})
    assert position_in(tmp_path) == ("stateful_callbacks.planned_fetch", 130, 1, 7)


def test_a_distributed_checkpoint_is_read_without_running_its_pickles(tmp_path):
    folder = saved_distributed(tmp_path / "dcp", other=STATE | {"seed": Touching(tmp_path / "ran")})
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.planner_data = Touching(tmp_path / "ran")
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert position_in(folder, "--key", "loader") == ("loader", 130, 1, 7)
    assert "seed must be an integer" in refusal("inspect", folder, "--key", "other")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "cause"), [(".metadata", "damaged .metadata"), ("__0_0.distcp", "cut short")])
def test_a_distributed_checkpoint_that_is_cut_short_is_refused(tmp_path, name, cause):
    os.truncate(saved_distributed(tmp_path) / name, 300)
    assert cause in refusal("inspect", tmp_path)


BAD_FILES = {
    "empty": (b"", "neither valid JSON"),
    "cut short": (TEXT[:-9], "neither valid JSON"),
    "binary": (b"\xfa\x1b[2J" * 9, "neither valid JSON"),
    "repr": (repr(STATE), "neither valid JSON"),
    "long number": ('{"step": ' + "9" * 10_000 + "}", "neither valid JSON"),
    "key twice": (TEXT[:-1] + ', "step": 131}', "one of its keys twice"),
    "very deep": ("[" * 10**6, "nested too deeply"),
    "wide": ("[" + "{}," * 2**20 + "0]", "over 2**20 brackets"),
    "deep": ("[" * 40 + TEXT + "]" * 40, "more than 32 levels"),
    "no state": ('{"step": 3}', "holds no loader's state"),
    "missing key": (TEXT.replace('"seed"', '"sed"'), "lacks the keys ['seed']"),
    "text for a number": (json.dumps(STATE | {"step": "130"}), "step must be an integer"),
    "wrong epoch": (json.dumps(STATE | {"epoch": 5}), "not in its epoch 5"),
    "newer": (json.dumps(STATE | {"version": 2}), "Upgrade planned_fetch"),
    "bad setting": (TEXT.replace("size=8", "size=x"), "global_batch_size is 'x'"),
    "control codes": (json.dumps(STATE | {"plan": "\x1b[2J\n"}), "not a list of name=value"),
    "pickle": (pickle.dumps(STATE), "bare pickle"),
    "half a zip": (b"PK\x03\x04" + bytes(99), "cut short or damaged"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_refused_in_one_line(tmp_path, data, cause):
    (tmp_path / "bad").write_bytes(data.encode() if isinstance(data, str) else data)
    assert cause in refusal("inspect", tmp_path / "bad")


def test_what_is_missing_huge_or_no_checkpoint_is_refused(tmp_path):
    assert "No such file" in refusal("inspect", tmp_path / "none")
    assert "is a folder without" in refusal("inspect", tmp_path)
    os.truncate(written(tmp_path / "huge", STATE), 2**36)
    assert "over the limit of 64 MiB" in refusal("inspect", tmp_path / "huge")
    for content, cause in (bytes(64 * 2**20 + 1), "over the limit"), (b"\x80\x02}(", "weights_only=True"):
        with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr("a/data.pkl", content)
        assert cause in refusal("inspect", tmp_path / "a.pt")


def test_text_from_a_file_is_printed_as_text(tmp_path):
    name = "[red]:smile:[/red]"
    state = state_of(Planner(Mixture({name: 50}, {name: 1}), global_batch_size=4))
    path = written(tmp_path / "a.json", {"\x1b]0;title\x07\u202e[link=x]": state})
    assert name in run("show", path, 0).stdout
    shown = run("inspect", path).stdout
    assert rf"{name}/length" in shown
    assert r"\x1b]0;title\x07\u202e[link=x]" in shown
    assert run("inspect", path, "--json").stdout.strip().isprintable()


def test_a_trillion_samples_are_questioned_without_torch(tmp_path):
    planner = Planner(10**12, global_batch_size=256, seed=1).amend(10**9, global_batch_size=512, exclude=[5])
    path, step = written(tmp_path / "a.json", state_of(planner, 2 * 10**9)), 1_500_000_000
    index = planner.plan(step).keys[3].dataset_index
    for arguments, expected in (
        (["inspect", path], "amend(1000000000, global_batch_size=512, exclude=[5])"),
        (["show", path, step, "--world-size", 8], str(index)),
        (["locate", path, index], str(step)),
        (["simulate", path, "--steps", 3], "768"),
    ):
        command = [sys.executable, "-X", "importtime", "-m", "planned_fetch", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert expected in result.stdout
        assert {"numpy", "torch", "pyarrow", "matplotlib", "PIL"} & imported == {"numpy"}
