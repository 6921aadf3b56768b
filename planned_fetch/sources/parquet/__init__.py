"""Datasets over plain Parquet files. They need pyarrow alone."""

from planned_fetch.sources.parquet.datasets import ParquetRows, ParquetWindows

__all__ = ["ParquetRows", "ParquetWindows"]
