"""Runs an example unchanged, and notes what `endless` delivers: `recording.py RECORDS SCRIPT ...`."""

import json
import runpy
import sys

import attrs

from planned_fetch import PlannedSampleLoader

if __name__ == "__main__":
    _, records, *sys.argv = sys.argv
    endless = PlannedSampleLoader.endless

    def recorded(loader):
        for batch in endless(loader):
            plan, samples = loader.last_plan, batch["input_ids"].flatten().split(batch["cu_seqlens"].diff().tolist())
            with open(records, "a", buffering=1) as file:
                for key, tokens in zip(plan.keys, samples, strict=True):
                    file.write(json.dumps([plan.step, attrs.astuple(key), bytes(tokens.tolist()).hex()]) + "\n")
            yield batch

    PlannedSampleLoader.endless = recorded
    runpy.run_path(sys.argv[0], run_name="__main__")
