"""Reading a table by the plan. `retrieval` is the way in.

excerpt  Those rows of one block that a span needs.
bundle   The remote payloads (BLOB values) of neighbouring rows, which are fetched together.
span     Consecutive steps that one shelf serves. If the blocks in use fit in the cache, that is a whole epoch and
         the shelf has the blocks; otherwise it has excerpts. A payload span is a part of one, with a shelf of bundles.
stretch  A few steps of a span, which are planned in one go.
tray     A stretch's cells, copied out of their parcels into one array a column.
pace     How many steps a span and a stretch have, and how far to look ahead. Processes that share a cache agree on it.
"""
