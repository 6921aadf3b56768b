"""Chooses the file system for a dataset's `paths` and `filesystem` arguments, and checks their URLs."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeAlias
from urllib.parse import unquote

import pyarrow.fs

from planned_fetch.datasets.source import IOCounter
from planned_fetch.io.client import Client, retrying
from planned_fetch.io.files import Files, LocalFiles, RemoteFiles

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# The scheme and the authority, which is a bucket or a server.
URL = re.compile(r"([a-z][a-z0-9+.-]*)://([^/]*)", re.IGNORECASE)
_S3_URL = re.compile(r"s3://[\w.-]+(/[^/]+)*/*")
_HDFS, _AZURE = ("hdfs", "viewfs"), ("abfs", "abfss")


def files_for(paths: Any, filesystem: Any, parallelism: int, io_counter: IOCounter) -> tuple[Files, list[str]]:
    """Return the storage for these arguments, and the entries of `paths`. No error repeats what could be a secret."""
    entries = list(map(_without_file_scheme, _entries_of(paths)))
    schemes = {_scheme(entry) for entry in entries}
    if len(schemes) > 1:
        kinds = " and ".join(f"{scheme}:// URLs" if scheme else "local paths" for scheme in sorted(schemes)[:2])
        raise ValueError(f"paths has both {kinds}. Open a dataset for each, and concatenate them.")
    [scheme], system = schemes, _unwrapped(filesystem)
    is_local = type(system).__name__ == "LocalFileSystem"
    if not scheme and (system is None or is_local):
        return LocalFiles(io_counter), entries
    if is_local:
        raise TypeError(f"filesystem must be one for {scheme}:// URLs, not LocalFileSystem.")
    for entry in entries:
        _require_plain(entry, system)
    if system is None:
        system = _default_filesystem(scheme, entries)
    if isinstance(system, pyarrow.fs.FileSystem):
        # A subtree or a handler may stand for anything.
        is_thread_safe, fork_safe = not system.type_name.startswith("py::"), False
    else:
        # Those that block may share one position in an archive or one connection. Only a fork carries memory:// along.
        is_thread_safe = system.async_impl and getattr(system, "fs", system).async_impl
        fork_safe = system.protocol == "memory"
    client = Client(functools.partial(_locate, system), parallelism, io_counter, is_thread_safe=is_thread_safe)
    return RemoteFiles(client, fork_safe), entries


def _entries_of(paths: Any) -> list[str]:
    if isinstance(paths, str | os.PathLike):
        entries = [paths]
    elif isinstance(paths, set | frozenset | bytes) or not isinstance(paths, Iterable):
        # The order of a set differs between processes, and with it the rows' would.
        raise TypeError(f"paths must be a file, a folder, a glob or a list of them, not {type(paths).__name__}.")
    else:
        entries = list(paths)
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise TypeError(f"paths must hold strings or Path objects, not {type(entry).__name__}.")
    if not entries or "" in entries:
        raise ValueError("paths is empty, or holds an empty string. Give a file, a folder or a glob.")
    return [os.fsdecode(entry) for entry in entries]


def _scheme(entry: str) -> str:
    if re.match(r"[\w+.-]+(://[^:]*)?::[\w+.-]+(://|::)", entry):
        raise ValueError("paths has a chained URL (with '::'). Build that file system, and give it in filesystem=.")
    return url[1].lower() if (url := URL.match(entry)) else ""


def _without_file_scheme(entry: str) -> str:
    if not (url := URL.match(entry)) or url[1].lower() != "file":
        return entry
    if url[2] not in ("", "localhost"):
        raise ValueError(f"{entry} names the machine {url[2]!r}. Write file:// and then an absolute path.")
    # Path.as_uri() escapes, and people who put file:// before a path do not.
    path = entry[url.end() :] or "/"
    return path if os.path.exists(path) else unquote(path)


def _unwrapped(filesystem: Any) -> Any:
    if isinstance(getattr(filesystem, "handler", None), pyarrow.fs.FSSpecHandler):
        return filesystem.handler.fs
    is_fsspec = any(kind.__name__ == "AbstractFileSystem" for kind in type(filesystem).__mro__)
    if not (filesystem is None or is_fsspec or isinstance(filesystem, pyarrow.fs.FileSystem)):
        raise TypeError(f"filesystem must be a file system of pyarrow or of fsspec, not {type(filesystem).__name__}.")
    return filesystem


def _require_plain(entry: str, system: Any) -> None:
    if not (url := URL.match(entry)):
        if entry.startswith("/") and isinstance(system, pyarrow.fs.S3FileSystem):
            raise ValueError("filesystem= goes with paths such as s3://bucket/key. Write them so, or leave it out.")
        return
    # A secret key may have a slash, so its @ need not be in the authority.
    has_password = re.match(r"[^:]+://[^/@:\[]*:(?!\d+(/|$)).*@", entry)
    if has_password or (url[1] == "s3" and set(url[2]) & set(":@")):
        raise ValueError(f"A URL in paths has credentials or a port after {url[1]}://. Give them in filesystem=.")
    if url[1] == "s3" and not _S3_URL.fullmatch(entry):
        raise ValueError(f"{entry} is not of the form s3://bucket/key, with a whole bucket name and no empty part.")


def _default_filesystem(scheme: str, urls: list[str]) -> Any:
    """Return Arrow's file system for a scheme if it has one that the URL can set up, and else fsspec's."""
    authority = urls[0].split("/")[2]
    if scheme == "s3":
        # The AWS SDK finds the credentials, but through Arrow neither the endpoint nor the bucket's region.
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        if not (endpoint or region):
            region = retrying(lambda: pyarrow.fs.resolve_s3_region(authority), urls[0], is_first=True)
        return pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region=region)
    if scheme in ("gs", "gcs") and hasattr(pyarrow.fs, "GcsFileSystem"):
        # Its own retries would go on for 15 minutes.
        return pyarrow.fs.GcsFileSystem(retry_time_limit=timedelta(seconds=2))
    if scheme in _HDFS or (scheme in _AZURE and "." in authority):
        _require_one_server(urls, lambda url: url.split("/")[2].rpartition("@")[2])
        try:
            return pyarrow.fs.FileSystem.from_uri(f"{scheme}://{authority}/")[0]
        except (OSError, pyarrow.ArrowException) as error:
            needs = "Java and libhdfs (see ARROW_LIBHDFS_DIR and CLASSPATH)" if scheme in _HDFS else "Azure support"
            raise OSError(f"pyarrow cannot open {scheme}://{authority}, for which it needs {needs}: {error}") from error
    try:
        import fsspec  # type: ignore[import-untyped, import-not-found, unused-ignore]

        kind = fsspec.get_filesystem_class(scheme)
        _require_one_server(urls, kind._get_kwargs_from_urls)  # noqa: SLF001
        return fsspec.core.url_to_fs(urls[0])[0]
    except ImportError as error:
        cause = error.__cause__ if isinstance(error.__cause__, ImportError) else error
        package = (cause.name or "").partition(".")[0]
        advice = f"the package {package}: pip install {package}" if package else "a package that is missing"
        raise ModuleNotFoundError(f"Reading {scheme}:// URLs needs {advice} ({error})", name=cause.name) from error
    except ValueError as error:
        if "Protocol not known" not in str(error):
            raise
        raise ValueError(f"Neither pyarrow nor fsspec knows {scheme}:// URLs. Give one in filesystem=.") from None


def _require_one_server(urls: list[str], server_of: Callable[[str], Any]) -> None:
    if any(server_of(url) != server_of(urls[0]) for url in urls):
        raise ValueError("The URLs in paths name several servers. Open a dataset for each, and concatenate them.")


def _locate(system: Any, path: str) -> tuple[Any, str]:
    """Return the file system, and its own name for a path or a URL."""
    if not isinstance(system, pyarrow.fs.FileSystem):
        return system, system._strip_protocol(path)  # noqa: SLF001
    if not (url := URL.match(path)):
        return system, path
    scheme, authority, rest = url[1].lower(), url[2], path[url.end() :]
    if scheme in _HDFS:
        return system, rest or "/"
    if scheme in _AZURE and "." in authority:
        # The container is before the account's host name, or else the first folder.
        return system, f"{authority.rpartition('@')[0]}{rest}".lstrip("/")
    return system, f"{authority}{rest}"
