"""Keeping a forked process, such as a worker of `multiprocessing.Pool`, from hanging."""

import os
from functools import cache, partial

import torch


@cache
def survive_forks() -> None:
    """Make every later child of this process compute on one thread, as a DataLoader's do.

    A child inherits OpenMP's record of torch's threads, but not the threads, and would wait for
    them for ever. Call this just before they are first used. Until then a child needs no limit.
    """
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
