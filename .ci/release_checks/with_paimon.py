"""Runs the demo in this folder, which keeps its table and checkpoints for the command. It needs the demo beside it."""

import sys
from pathlib import Path

import demo
import demo_trainer
import pyarrow as pa
from pypaimon.multimodal import connect
from pypaimon.table.row.blob import Blob

import planned_fetch

WAREHOUSE = Path("warehouse").absolute()


def digits(state):
    return demo_trainer.open_digits(WAREHOUSE, "train", demo_trainer.augment, state)


def check_video_is_refused():
    """Only a Paimon table has video columns, so an install without extras cannot show this."""
    schema = pa.schema({"frame": pa.int64(), "camera": pa.large_binary()})
    connection = connect(options={"warehouse": str(WAREHOUSE)})
    table = connection.create_table("videos", schema=schema, options={"video-frame-field": "camera"})
    Path("video.bin").write_bytes(b"never decoded")
    table.add_videos([(Blob.from_local(str(Path("video.bin").absolute())), pa.table({"frame": [0]}), 0)])
    refusal = None
    try:
        planned_fetch.PaimonRows(table)
    except ImportError as error:
        refusal = error
    assert "planned-fetch[video]" in str(refusal), refusal
    print(refusal)


if __name__ == "__main__":
    assert Path(planned_fetch.__file__).is_relative_to(sys.prefix), planned_fetch.__file__
    demo.main(Path.cwd())
    check_video_is_refused()
