"""Where one extra is installed, and no other: what it is for can be used."""

import importlib
import io
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import planned_fetch


def command(*arguments):
    subprocess.run([sys.executable, "-m", "planned_fetch", *arguments], check=True, stdout=subprocess.DEVNULL)


def paimon():
    from pypaimon.multimodal import connect

    rows = pa.table({"number": [3, 4]})
    (table := connect(options={"warehouse": "warehouse"}).create_table("numbers", schema=rows.schema)).add(rows)
    assert planned_fetch.PaimonRows(table)[1]["number"] == 4


def images():
    from PIL import Image

    Image.new("RGB", (64, 48)).save(file := io.BytesIO(), "JPEG")
    assert planned_fetch.decode_image(file.getvalue()).shape == (3, 48, 64)
    assert planned_fetch.RandomCropDecoder(32)(file.getvalue()).shape == (3, 32, 32)


def video():
    importlib.import_module("planned_fetch.media.video")
    assert importlib.import_module("av").Codec("h264").is_decoder


def tokenize():
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save("tokenizer.json")
    pq.write_table(pa.table({"text": ["b a b"]}), "texts.parquet")
    command("tokenize", "texts.parquet", "--tokenizer", "tokenizer.json", "--out", "tokens")
    assert planned_fetch.TokenDocuments("tokens")[0]["input_ids"].tolist() == [1, 0, 1, 2]


def plots():
    torch.save(planned_fetch.DataLoader(range(100), 8).state_dict(), "state.pt")
    command("simulate", "state.pt", "--plot", "plan.png")
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")


if __name__ == "__main__":
    extra = sys.argv[1]
    if extra in globals():
        globals()[extra]()
    else:
        # An integration checks its framework's version as it is imported.
        importlib.import_module(f"planned_fetch.integrations.{extra}")
    print(f"The extra `{extra}` works alone.")
