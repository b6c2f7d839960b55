"""The one use of Dask's private API, so that a new Dask can break only this file."""

import uuid
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask._task_spec import DataNode, Task, TaskRef, convert_legacy_graph
from dask.base import clone_key
from dask.graph_manipulation import checkpoint
from dask.highlevelgraph import HighLevelGraph


def read_again(arrays: Sequence[Any], after: da.Array) -> list[Any]:
    """`arrays`, or None, from tasks of their own that start once `after` is computed.

    Their first reading then need not stay in memory. Dask's own `bind` is meant for this, but it
    leaves a slice of an array tied to the first reading.
    """
    done, seed = checkpoint(after), uuid.uuid4().hex
    return [None if array is None else _copy(array, done, seed) for array in arrays]


def _copy(image: da.Array, done: Any, seed: str) -> da.Array:
    graph = convert_legacy_graph(dict(image.dask))
    names = {key: clone_key(key, seed) for key in graph if not isinstance(graph[key], DataNode)}
    tasks = {}
    for key, name in names.items():
        inputs: Any = {one: names[one] for one in graph[key].dependencies if one in names}
        task = graph[key].substitute(inputs, key=name)
        tasks[name] = task if inputs else Task(name, _first, task, TaskRef(done.key))
    name = clone_key(image.name, seed)
    for index in np.ndindex(image.numblocks):  # chunks that are data already
        tasks.setdefault(
            (name, *index), Task((name, *index), _first, TaskRef((image.name, *index)))
        )
    needed: Any = [image, done]
    layers = HighLevelGraph.from_collections(name, tasks, needed)
    return da.Array(layers, name, image.chunks, meta=image)


def _first(value: Any, *_: Any) -> Any:
    return value
