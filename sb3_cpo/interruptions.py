"""
Changes to a model that happen whole or not at all.

An update rewrites layers in other units and moves several networks and statistics in turn. A model that was stopped
in between would still run and could be saved, but would be wrong.
"""

import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr
from torch import nn

Method = TypeVar("Method", bound=Callable[..., Any])

#: The signals whose handlers commonly stop training or save the model. Windows has only the first two.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


def all_or_nothing(method: Method) -> Method:
    """Make a model's method finish before a signal is handled, and undo it if it raises."""

    @wraps(method)
    def guarded(model: BaseAlgorithm, *args: Any, **kwargs: Any) -> Any:
        with _postponed_signals(), th.enable_grad():
            restore = _snapshot(model)
            try:
                return method(model, *args, **kwargs)
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt):
                    # It can strand a context manager, whose clean-up would otherwise run later, on the restored model.
                    traceback.clear_frames(error.__traceback__)
                    for frame, _ in traceback.walk_tb(error.__traceback__):
                        _ = frame.f_locals  # Refreshes the copy that Python 3.10 keeps under a debugger.
                restore()
                raise

    return cast(Method, guarded)


def clone(state: Any) -> Any:
    """A copy of nested state dicts that shares no tensor with them. It is much faster than ``deepcopy``."""
    if isinstance(state, dict):
        return {key: clone(value) for key, value in state.items()}
    return state.clone() if isinstance(state, th.Tensor) else state


def _snapshot(model: BaseAlgorithm) -> Callable[[], None]:
    """:return: A function that puts the model back as it is now."""
    attributes = dict(vars(model))
    parts = [recursive_getattr(model, name) for name in model._get_torch_save_params()[0]]
    states = [clone(part.state_dict()) for part in parts]
    modules = [module for part in parts if isinstance(part, nn.Module) for module in part.modules()]
    hooks = [module._forward_hooks.copy() for module in modules]

    def restore() -> None:
        vars(model).update(attributes)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        for module, before in zip(modules, hooks, strict=True):
            for key in module._forward_hooks.keys() - before.keys():
                del module._forward_hooks[key]

    return restore


@contextmanager
def _postponed_signals() -> Iterator[None]:
    """Run Python's signal handlers after the block rather than within it. A second Ctrl-C does not wait."""
    is_main = threading.current_thread() is threading.main_thread()  # Handlers run in no other.
    handlers = {number: handler for number in _SIGNALS if is_main and callable(handler := signal.getsignal(number))}
    waiting: dict[Any, Any] = {}

    def postpone(number: Any, frame: Any) -> None:
        if number == signal.SIGINT and number in waiting:
            handlers[number](number, waiting.pop(number))
        else:
            waiting[number] = frame

    try:
        for number in handlers:
            signal.signal(number, postpone)
        yield
    finally:
        for number, handler in reversed(handlers.items()):  # Ctrl-C last, so that it cannot cut this short.
            signal.signal(number, handler)
        for number, frame in waiting.items():
            handlers[number](number, frame)
