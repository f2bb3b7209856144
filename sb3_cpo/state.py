"""Saving NumPy state in SB3's zip."""

from typing import Any

import numpy as np
import torch as th


class ArrayState:
    """Gives an object's NumPy attributes the ``state_dict`` interface that SB3 saves and loads."""

    def state_dict(self) -> dict[str, th.Tensor]:
        return {name: th.tensor(value) for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        if strict and state.keys() != self.state_dict().keys():
            raise ValueError(f"{type(self).__name__} holds {list(self.state_dict())}, but was given {list(state)}.")
        # The last axis counts costs. A model that had none has nothing to tell one that has, and the reverse.
        if all(value.shape[-1:] == vars(self)[name].shape[-1:] for name, value in state.items()):
            vars(self).update({name: value.cpu().numpy().copy() for name, value in state.items()})
