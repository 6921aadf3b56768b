"""Rows and windows of any table that is stored in blocks. Nothing here knows a table format.

From the top: `rows` and `windows` are the datasets, `table` reads cells by row number, `ahead/` gets them ready by the
plan, `blocks` decodes them from a `storage`, and `columns` says what they become. `filters/` is the `where=` argument.

block    Rows that are decoded together, such as a row group.
parcel   A cache entry's key, and the way to load it.
shelf    Some rows of a table, cut into numbered parcels and searched by row number.
"""
