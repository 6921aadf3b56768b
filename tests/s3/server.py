"""A real S3 server on loopback: SeaweedFS. Needs neither pypaimon nor pytest."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pyarrow.fs

BUCKET, REGION = "samples", "us-east-1"
ACCESS_KEY, SECRET_KEY = "reader-7f3a", "secret-of-the-tests-91c2"
HOW_TO_INSTALL = "SeaweedFS is not installed: run `make seaweedfs`, or put `weed` on the PATH"
_TOOLS = Path(__file__).parents[2] / ".tools" / "seaweedfs" / "bin"
_SERVICES = ("master", "volume", "filer", "s3")
_START_S = 120


def find_weed():
    return shutil.which("weed", path=os.pathsep.join([str(_TOOLS), *os.get_exec_path()]))


def filesystem(endpoint, **settings):
    credentials = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}
    return pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region=REGION, **credentials | settings)


def catalog_options(endpoint, warehouse):
    return {
        "warehouse": warehouse,
        "fs.s3.endpoint": endpoint,
        "fs.s3.region": REGION,
        "fs.s3.accessKeyId": ACCESS_KEY,
        "fs.s3.accessKeySecret": SECRET_KEY,
        "s3.path-style-access": "true",
    }


class Server:
    """Started again after `kill`, it has the same port and the same objects."""

    def __init__(self, folder):
        self._folder = Path(folder)
        names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self._process = None

    def __enter__(self):
        user = {"name": "tests", "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]}
        keys = {"identities": [user | {"actions": ["Admin", "Read", "Write", "List"]}]}
        (self._folder / "keys.json").write_text(json.dumps(keys))
        try:
            self.start()
            self._await_writing()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Returns before the server answers."""
        command = [
            *(find_weed(), "server", f"-dir={self._folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-s3", "-s3.config=keys.json", "-s3.port.iceberg=0"),
            *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *("-volume.max=64", "-volume.minFreeSpace=0", "-master.volumeSizeLimitMB=1024"),
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        for service in _SERVICES:
            # It has no option for the place of these.
            Path(f"/tmp/seaweedfs-{service}-grpc-{self._ports[f'{service}.port.grpc']}.sock").unlink(missing_ok=True)

    def upload(self, folder, prefix):
        """The URL of a copy of a local folder."""
        self._await_writing()
        remote = filesystem(self.endpoint)
        for path in Path(folder).rglob("*"):
            if path.is_file():
                with remote.open_output_stream(f"{BUCKET}/{prefix}/{path.relative_to(folder)}", None) as file:
                    file.write(path.read_bytes())
        return f"s3://{BUCKET}/{prefix}"

    def _await_writing(self):
        """For some 15 s after a start, it takes no more than one write."""
        once = pyarrow.fs.AwsStandardS3RetryStrategy(max_attempts=1)
        remote = filesystem(self.endpoint, allow_bucket_creation=True, retry_strategy=once)
        deadline = time.monotonic() + _START_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                remote.create_dir(BUCKET)
                for _ in range(2):
                    with remote.open_output_stream(f"{BUCKET}/.ready") as file:
                        file.write(b"ready")
                return
            time.sleep(0.1)
        raise RuntimeError(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()[-3000:]}")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]
