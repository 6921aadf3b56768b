"""Datasets over Apache Paimon tables. pypaimon is imported when the first one is opened."""

from planned_fetch.sources.paimon.datasets import PaimonRows, PaimonWindows

__all__ = ["PaimonRows", "PaimonWindows"]
