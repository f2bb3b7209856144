"""
Small networks train on one thread.

More threads gain them nothing, and while they wait for work they starve other runs on the same machine.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th
from torch import nn

from sb3_cpo.structure import is_small


@contextmanager
def threads_for(network: nn.Module) -> Iterator[None]:
    """Use one of torch's threads within the block if the network is small. The user's number comes back after it."""
    n_threads = th.get_num_threads()
    if n_threads == 1 or not is_small(network):
        yield
        return
    try:
        th.set_num_threads(1)
        yield
    finally:
        th.set_num_threads(n_threads)
