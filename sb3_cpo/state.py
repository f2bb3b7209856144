"""Saving NumPy state in SB3's zip."""

from typing import Any

import numpy as np
import torch as th


class ArrayState:
    """
    Gives an object's NumPy attributes the ``state_dict`` interface that SB3 saves and loads.

    An array's last axis has a fixed length, which follows from the number of costs. Other axes may grow.
    """

    def state_dict(self) -> dict[str, th.Tensor]:
        return {
            name: th.tensor(value) for name, value in vars(self).items() if isinstance(value, np.ndarray | np.generic)
        }

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """:param strict: Whether ``state`` must hold every array. It may never hold others."""
        own, owner = self.state_dict(), type(self).__name__
        if state.keys() - own.keys() or (strict and own.keys() - state.keys()):
            raise ValueError(f"{owner} holds {list(own)}, but was given {list(state)}.")
        for name, value in state.items():
            if value.shape[-1:] != own[name].shape[-1:]:
                raise ValueError(
                    f"{owner}.{name} has the shape {tuple(own[name].shape)}, but was given {tuple(value.shape)}, "
                    "which is for another number of costs."
                )
        vars(self).update({name: value.cpu().numpy().copy() for name, value in state.items()})
