"""Arrow arrays that keep nothing of the larger ones that they were taken from."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from planned_fetch.planning.units import concatenated_ranges

_LIST_VIEWS = (pa.ListViewType, pa.LargeListViewType)


def shares_values(kind: pa.DataType) -> bool:
    """Whether `take` keeps all of the parent's values. Views of text are made plain when a table is opened."""
    if isinstance(kind, pa.BaseExtensionType):
        return shares_values(kind.storage_type)
    children = (kind.field(number).type for number in range(kind.num_fields))
    return isinstance(kind, (pa.DictionaryType, *_LIST_VIEWS)) or any(map(shares_values, children))


def compacted(taken: pa.Array) -> pa.Array:
    """The same cells and type. `taken` comes straight from `take`, so it is no slice."""
    kind = taken.type
    if not shares_values(kind):
        return taken
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, compacted(taken.storage))
    if pa.types.is_dictionary(kind):
        used = pc.unique(taken.indices).drop_null().sort()
        indices = pc.index_in(taken.indices, used).cast(kind.index_type)
        return pa.DictionaryArray.from_arrays(indices, compacted(taken.dictionary.take(used)), ordered=kind.ordered)
    buffers = taken.buffers()[: kind.num_buffers]
    if isinstance(kind, _LIST_VIEWS):
        offsets, sizes = taken.offsets.to_numpy(), taken.sizes.to_numpy() * np.asarray(taken.is_valid())
        starts = sizes.cumsum() - sizes
        children = [taken.values.take(concatenated_ranges(offsets, sizes))]
        buffers[1:] = (pa.py_buffer(each.astype(offsets.dtype)) for each in (starts, sizes))
    else:
        children = list(map(taken.field, range(kind.num_fields))) if pa.types.is_struct(kind) else [taken.values]
    # Arrow aborts on a map whose entries have an unknown count of nulls.
    return pa.Array.from_buffers(kind, len(taken), buffers, taken.null_count, children=list(map(compacted, children)))
