"""The public names and signatures. A line here is a promise to users: add to them, but change or remove none.

Annotations are left out, since each version of Python prints them in its own way.
"""

import abc
import ast
import inspect
from pathlib import Path

import click
import pyarrow as pa
import pyarrow.parquet as pq

import planned_fetch
from planned_fetch import (
    DataLoader,
    FetchError,
    ParquetRows,
    PlannedSampleLoader,
    Planner,
    Source,
    integrations,
    testing,
)
from planned_fetch.cli.main import main

PACKAGE = """
BlockShuffle(*, window_blocks=16, block_size=None)
    .block_size
    .window_blocks
CenterCropDecoder(size, *, resize=None, interpolation='bilinear')
    .__call__
    .interpolation
    .resize
    .size
CheckpointMismatch is ValueError
DataLoader(dataset, batch_size=1, shuffle=None, sampler=None, batch_sampler=None, num_workers=0, collate_fn=None,
        pin_memory=False, drop_last=False, timeout=0, worker_init_fn=None, multiprocessing_context=None, generator=None,
        *, prefetch_factor=None, persistent_workers=False, pin_memory_device='', in_order=True, seed=None, rank=None,
        world_size=None, process_group=None, replication=1, **options) is PlannedSampleLoader
    .worker_init_fn
FetchError(message, key=None, step=None) is RuntimeError
IOCounter()
    .add(*, bytes_read=0, bytes_used=0, requests=0, cache_hits=0)
    .total()
JsonlRows(paths, *, columns=None, filesystem=None, fill_missing=False, column_transforms=None, adapter=None,
        cache_bytes=None, cache_dir=None, max_concurrent_requests=64, manifest=None, executor=None) is Dataset
    .__getitem__
    .__getitems__
    .__len__
    .block_lengths
    .fork_safe
LeRobotWindows(root, *, episodes=None, delta_timestamps=None, image_transforms=None, return_uint8=False,
        drop_n_first_frames=0, drop_n_last_frames=0, columns=None, tolerance_s=0.0001, filesystem=None, manifest=None,
        cache_bytes=None, cache_dir=None, max_concurrent_requests=64) is Dataset
    .__getitem__
    .__getitems__
    .__len__
    .block_lengths
    .fork_safe
Lookahead
    .between_amendments(step)
    .cache_share
    .epoch_around(step)
    .group_steps
    .is_shuffled
    .name
    .of_all_ranks()
    .on_this_machine()
    .process_count
    .rank
    .ranks_on_this_machine
    .reads(steps)
    .restricted(name, is_kept)
    .share_size
    .steps
    .token
    .window_blocks
    .world_size
Map(dataset, function)
    .__getitem__
    .__getitems__
    .__len__
    .block_lengths
    .dataset
    .function
    .identity
MdsRows(paths, *, columns=None, images='pil', fill_missing=False, filesystem=None, manifest=None,
        column_transforms=None, adapter=None, cache_bytes=None, cache_dir=None, max_concurrent_requests=64) is Dataset
    .__getitem__
    .__getitems__
    .__len__
    .block_lengths
    .fork_safe
Mixture(datasets, weights, *, epoch_size=None, one_source_per_step=False)
    .__getitem__
    .__len__
    .datasets
    .epoch_size
    .identity
    .one_source_per_step
    .weights
PackCollator(*, column='input_ids', width=0, pad_id=0, flatten=False, shift=False)
    .__call__
    .column
    .flatten
    .pad_id
    .shift
    .width
Packed(dataset, lengths, capacity, *, oversized='error', column='input_ids', cache_dir=None)
    .__getitem__
    .__len__
    .capacity
    .column
    .dataset
    .identity
PaimonRows(table, *, columns=None, where=None, snapshot_id=None, tag=None, schema_id=None, column_transforms=None,
        adapter=None, cache_bytes=None, cache_dir=None, max_concurrent_requests=64) is Dataset
    .__getitem__
    .__getitems__
    .__len__
    .block_lengths
    .fork_safe
    .snapshot_id
    .tag_snapshot(name)
    .to_arrow(indices)
PaimonWindows(table, *, columns=None, where=None, snapshot_id=None, tag=None, schema_id=None, group_key='episode_index',
        order_key='frame_index', frame_offsets=None, delta_timestamps=None, fps=None, tolerance_s=None,
        window_size=None, anchor_columns=None, stride=1, anchor_row_ids=None, boundary=None, tail=None, pad_values=None,
        column_transforms=None, adapter=None, cache_bytes=None, cache_dir=None, max_concurrent_requests=64) is Dataset
    .__getitem__
    .__getitems__
    .__len__
    .block_lengths
    .fork_safe
    .snapshot_id
    .tag_snapshot(name)
ParquetRows(paths, *, columns=None, where=None, filesystem=None, fill_missing=False, int96_unit=None,
        column_transforms=None, adapter=None, cache_bytes=None, cache_dir=None, max_concurrent_requests=64,
        manifest=None) is Dataset
    .__getitem__
    .__getitems__
    .__len__
    .block_lengths
    .fork_safe
    .to_arrow(indices)
ParquetWindows(paths, *, columns=None, where=None, filesystem=None, fill_missing=False, int96_unit=None,
        group_key='episode_index', order_key='frame_index', frame_offsets=None, delta_timestamps=None, fps=None,
        tolerance_s=None, window_size=None, anchor_columns=None, stride=1, anchor_row_ids=None, boundary=None,
        tail=None, pad_values=None, column_transforms=None, adapter=None, cache_bytes=None, cache_dir=None,
        max_concurrent_requests=64, manifest=None) is Dataset
    .__getitem__
    .__getitems__
    .__len__
    .block_lengths
    .fork_safe
PlannedSampleLoader(dataset, planner=None, *, num_workers=0, executor=None, threads_per_worker=1, collate_fn=None,
        transform=None, rank=None, world_size=None, process_group=None, replication=1, micro_batches=1,
        micro_batch_size=None, agreement_timeout=None, seed=None, identity=None, on_mismatch='raise',
        prefetch_factor=None, prefetch_bytes=None, persistent_workers=True, multiprocessing_context=None,
        worker_init_fn=None, worker_reset_fn=None, timeout=0, io_retries=3, on_error='raise', max_replaced_rate=0.01,
        own_generators='warn', seed_globals=('python', 'numpy', 'torch'), pin_memory=False, device=None,
        device_transform=None, device_prefetch=None, device_copy='pinned')
    .__enter__
    .__exit__
    .__iter__
    .__len__
    .close()
    .dataset
    .endless()
    .epoch
    .fetch_samples(keys, *, advance=True)
    .last_plan
    .load_state_dict(state)
    .planner
    .prefetch_factor
    .reshard(*, rank=None, world_size=None, process_group=None, micro_batches=None)
    .seek(step)
    .set_epoch(epoch)
    .state_dict(step=None)
    .stats(*, since_last_call=False)
    .step
Planner(dataset, *, global_batch_size, seed=0, shuffle=True, drop_last=False, costs=None, lengths=None,
        group_by_length=False)
    .amend(at_step, *, global_batch_size=None, weights=None, skip_steps=0, exclude=None, seen=None, dataset=None,
        lengths=None, costs=None)
    .batch_shapes(*, steps=None, world_size=1, micro_batches=1, micro_batch_size=None)
    .drop_last
    .from_state(state, *, dataset=None, lengths=None, costs=None, exclude=None)
    .global_batch_size
    .heaviest_steps(count, *, by=None, steps=None, world_size=1, micro_batches=1, micro_batch_size=None)
    .length
    .locate(dataset_index, *, epoch=0, source='')
    .plan(step)
    .seed
    .shuffle
    .steps(epoch)
    .steps_per_epoch
    .tokens_by_source(steps)
RandomCropDecoder(size, *, scale=(0.08, 1.0), ratio=(0.75, 1.3333333333333333), flip=True, interpolation='bilinear')
    .__call__
    .flip
    .interpolation
    .ratio
    .scale
    .size
SampleKey(dataset_index, draw=0, source='', piece=0)
    .dataset_index
    .draw
    .piece
    .source
Source
    .__getitem__
    .__getitems__
    .__len__
    .advice(lookahead)
    .block_labels
    .block_lengths
    .cache_need(lookahead)
    .decode(sample)
    .decoded_keys
    .fork_safe
    .identity
    .io_counter
    .is_in_memory()
    .prefetch(lookahead, step)
    .read(indices)
    .read_batch(indices)
    .read_batches(indices)
    .read_numbers(column)
    .require_extends(earlier)
    .stop_prefetch()
StepPlan
    .epoch
    .for_micro_batch(number, micro_batches)
    .for_rank(rank, world_size)
    .is_last_micro_batch
    .keys
    .loss_weight
    .micro_batches
    .packs
    .padding
    .step
    .target_count
    .token_count
TokenDocuments(paths, *, dtype=None, eos_id=None, filesystem=None, manifest=None, cache_bytes=None, cache_dir=None,
        max_concurrent_requests=64) is Dataset
    .__getitem__
    .__getitems__
    .__len__
    .block_lengths
    .fork_safe
    .lengths
TokenWindows(paths, sequence_length, *, dtype=None, eos_id=None, filesystem=None, manifest=None, cache_bytes=None,
        cache_dir=None, max_concurrent_requests=64) is Dataset
    .__getitem__
    .__getitems__
    .__len__
    .block_lengths
    .fork_safe
WebDatasetRows(paths, *, columns=None, decode=False, fill_missing=False, filesystem=None, manifest=None, executor=None,
        column_transforms=None, adapter=None, cache_bytes=None, cache_dir=None, max_concurrent_requests=64) is Dataset
    .__getitem__
    .__getitems__
    .__len__
    .block_lengths
    .fork_safe
decode_image(value, mode='RGB')
gather_results(loader, results)
rng()
shared_seed(generator=None, *, process_group=None, agreement_timeout=None)
shared_snapshot(table, *, process_group=None, agreement_timeout=None)
snapshot_of(state, source='')
"""

# Of what users are handed, and never import.
RESULTS = """
plan.keys
    .__getitem__
    .__iter__
    .__len__
    .draws()
    .indices()
    .step
loader.stats()
    .bytes_in_flight
    .bytes_read
    .bytes_used
    .cache_hits
    .replacements
    .requests
    .restarts
    .samples
    .samples_per_s
    .wait_fraction
    .worker_utilization
"""

INTEGRATIONS = """
accelerate.prepare_loader(accelerator, loader, *, evaluation=False)
lightning.PlannedLoading()
ray.RayWorkers(count, *, cpus=1, resources=None, address=None, wait=0)
ray.prepare_loader(loader)
torchtitan.PlannedDataLoader(config, *, dp_world_size, dp_rank, tokenizer, **sizes)
transformers.PlannedTrainer(*arguments, on_mismatch='raise', **keywords)
trl.PlannedDPOTrainer(model, ref_model=None, args=None, data_collator=None, train_dataset=None, *arguments, **keywords)
trl.PlannedGRPOTrainer(*arguments, **keywords)
trl.PlannedSFTTrainer(model, args=None, data_collator=None, train_dataset=None, *arguments, **keywords)
"""

COMMAND = """
planned-fetch [--version]
check FACTORY [--steps=8] [--json]
diff FIRST SECOND [--key...] [--json]
inspect STATE [--key] [--json]
locate STATE SAMPLES... [--epoch...] [--factory] [--key] [--json]
manifest PATHS... --out [--format] [--ray] [--workers] [--json]
preflight [STATE] [--factory] [--start] [--steps] [--world-size] [--micro-batches] [--count=3] [--key] [--json]
replay STATE STEP --factory --out [--sheet] [--world-size=1] [--rank] [--key] [--json]
show STATE STEP [--world-size=1] [--rank] [--factory] [--key] [--json]
simulate [STATE] [--factory] [--start=0] [--steps] [--world-size=1] [--plot] [--key] [--json]
tokenize [PATHS...] --out --tokenizer [--column] [--where] [--format] [--factory] [--eos] [--no-eos] [--skip-bad-rows]
        [--shard-tokens=1073741824] [--workers] [--ray] [--json]
tune FACTORY [--batch-size] [--max-workers] [--seconds=2.0] [--json]
warm [STATE] --factory [--start] --steps [--world-size] [--ranks] [--dry-run] [--key] [--json]
"""

PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__getitems__", "__iter__", "__len__"}
LISTED_FOR_EACH_TABLE = {"__getitem__", "__getitems__", "__len__", "block_lengths", "fork_safe"}


def entries(text):
    """One for each line, but for a line that is indented by eight, which goes on from the one before."""
    return [line.strip() for line in text.strip().replace("\n" + " " * 8, " ").splitlines()]


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


def is_ours(kind):
    return kind.__module__.startswith("planned_fetch.")


def members_of(kind):
    """Those that this package defines, without those of a base that is public itself."""
    bases = [base for base in kind.__mro__[1:] if base.__name__ in planned_fetch.__all__]
    names = {name for base in filter(is_ours, kind.__mro__) for name in vars(base)}
    names -= {name for base in bases for name in dir(base)} - (LISTED_FOR_EACH_TABLE if Source in bases else set())
    for name in sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS):
        member = getattr(kind, name)
        is_method = inspect.isroutine(member) and callable(member) and name not in PROTOCOLS
        yield f".{name}{signature_of(member) if is_method else ''}"


def described(name, value):
    if not inspect.isclass(value):
        return [name + signature_of(value)]
    bases = [base for base in value.__mro__[1:] if base.__name__ in planned_fetch.__all__ or not is_ours(base)]
    bases = [base for base in bases if base not in (Source, abc.ABC)]
    base = f" is {bases[0].__name__}" if bases[0] is not object else ""
    # Only a planner makes plans, and only a loader lookaheads.
    is_made_by_users = inspect.isfunction(value.__init__) and name not in ("StepPlan", "Lookahead")
    arguments = signature_of(value.__init__) if is_made_by_users else ""
    return [name + arguments + base, *members_of(value)]


def exported_by(path):
    """From the source, since no one environment holds all the frameworks."""
    body = ast.parse(path.read_text()).body
    defined = {node.name: node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    listed = [node.value for node in body if ast.unparse(node).startswith("__all__ = ")]
    for name in (name for names in listed for name in ast.literal_eval(names)):
        function = defined[name]
        if isinstance(function, ast.ClassDef):
            function = next(node for node in function.body if getattr(node, "name", "") == "__init__")
            del function.args.args[0]
        for node in ast.walk(function.args):
            node.annotation = None
        yield f"{path.stem}.{name}({ast.unparse(function.args)})"


def usage_of(command):
    def word(parameter):
        if isinstance(parameter, click.Argument):
            text = parameter.name.upper()
        else:
            default = parameter.to_info_dict()["default"]
            text = "/".join(parameter.opts) + (f"={default}" if type(default) in (int, float) else "")
        text += "..." * (parameter.multiple or parameter.nargs == -1)
        return text if parameter.required else f"[{text}]"

    return " ".join(map(word, command.params))


def test_the_package():
    found = [line for name in planned_fetch.__all__ for line in described(name, getattr(planned_fetch, name))]
    assert found == entries(PACKAGE)


def test_the_tables_are_sources():
    tables = ["PaimonRows", "PaimonWindows", "ParquetRows", "ParquetWindows"]
    assert all(issubclass(getattr(planned_fetch, name), Source) for name in tables)


def test_the_results():
    planner = Planner(4, global_batch_size=2)
    results = {"plan.keys": planner.plan(0).keys, "loader.stats()": PlannedSampleLoader(range(4), planner).stats()}
    found = [line for name, value in results.items() for line in (name, *members_of(type(value)))]
    assert found == entries(RESULTS)


def test_the_attributes_that_only_instances_have(tmp_path):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "rows.parquet")
    promised = [
        (FetchError("Failed."), "key step"),
        (ParquetRows(tmp_path), "files fork_safe identity"),
        (PlannedSampleLoader(range(4)), "batch_sampler sampler"),
        (DataLoader(range(4)), "batch_size collate_fn drop_last generator multiprocessing_context num_workers"),
        (DataLoader(range(4)), "persistent_workers pin_memory prefetch_factor timeout"),
    ]
    for value, names in promised:
        assert [name for name in names.split() if not hasattr(value, name)] == []


def test_the_testing_module():
    assert [name + signature_of(getattr(testing, name)) for name in testing.__all__] == [
        "check_resume(factory, *, steps=8)",
        "check_source(source, *, timeout=60)",
    ]


def test_the_integrations():
    paths = sorted(Path(integrations.__file__).parent.glob("*.py"))
    assert [line for path in paths for line in exported_by(path)] == entries(INTEGRATIONS)


def test_the_command():
    commands = {"planned-fetch": main, **dict(sorted(main.commands.items()))}
    assert [f"{name} {usage_of(command)}" for name, command in commands.items()] == entries(COMMAND)
