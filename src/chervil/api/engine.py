"""`Engine` and `State`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from chervil.errors import InputError
from chervil.formats.model import TensorInfo
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Shapes
from chervil.runtime.run.state import CarriedState, RestartWarning


@dataclass(frozen=True)
class Stats:
    compilations: int  # plans built
    cache_hits: int  # plans read from the cache or from a saved engine
    peak_device_bytes: int  # constants and working memory


class State(Mapping[str, Any]):
    """Made by `Engine.state`. As a mapping it gives a copy of each tensor, under the name of its input."""

    def __init__(self, carried: CarriedState) -> None:
        self._carried = carried

    def reset(self) -> None:
        """Forget everything, so that the next run is a first one."""
        self._carried.reset()

    def __getitem__(self, name: str) -> Any:
        return self._carried.copy_of(name)

    def __contains__(self, name: object) -> bool:
        return name in self._carried.names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._carried.names())

    def __len__(self) -> int:
        return len(self._carried.names())

    __eq__, __hash__ = object.__eq__, object.__hash__


class Engine:
    """A compiled model, made by `chervil.compile` or `chervil.load`. Any number of threads may use it at once."""

    def __init__(self, model: CompiledModel) -> None:
        self._model, self._restarts = model, RestartWarning(model.source.label, model.inputs)

    @property
    def device(self) -> str:
        """The name of the device that it runs on, which tells what "auto" chose."""
        return self._model.device.name

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The inputs that a run must give. A dynamic size is its name, or None if it has none."""
        return tuple(self._model.inputs.accepted[name] for name in self._model.inputs.required)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The outputs. A dynamic size is an expression over the inputs' sizes, as text, or None if data decides it."""
        return self._model.outputs()

    @property
    def stats(self) -> Stats:
        """A snapshot with `compilations` (plans built), `cache_hits` (plans read from the cache or a saved engine) and
        `peak_device_bytes` (the weights, plus each plan's largest working memory)."""
        store = self._model.store
        return Stats(store.compilations, store.cache_hits, store.peak_bytes())

    def run(
        self,
        feed: Mapping[str, Any],
        *,
        state: State | None = None,
        timeout: float | None = None,
        as_tensors: bool = False,
    ) -> dict[str, Any]:
        """New arrays by output name, in the model's order. `timeout` is in seconds, and does not count compiling.

        The timeout, or Ctrl-C, ends even an endless loop. With `as_tensors`, the outputs are Tensors that stay on
        the engine's device.
        """
        if timeout is not None and not (isinstance(timeout, int | float | np.number) and timeout > 0):
            raise InputError(f"timeout must be a positive number of seconds or None, not {timeout!r}")
        wrap = carried = None
        if as_tensors:
            from chervil.eager.tensor import wrapper_for

            wrap = wrapper_for(self._model.device)
        if state is None:
            self._restarts.note(feed)
        elif not isinstance(state, State) or (carried := state._carried).inputs is not self._model.inputs:  # noqa: SLF001
            raise InputError("state must come from this engine's method `state`")
        return self._model.run(feed, carried, timeout, None, wrap)

    def state(self, pairs: Mapping[str, str] | None = None) -> State:
        """A new, empty state, through which each of these outputs is the given input of the next run.

        Without pairs, it carries the model's own variables.
        On the CPU and on a GPU, an output that is its input with more concatenated to it grows in place. On a GPU, the
        tensors stay on the device.
        """
        return State(self._model.state(pairs))

    def warmup(self, shapes: Shapes | Iterable[Shapes] | None = None) -> None:
        """Compile ahead for these input shapes: their bucket's plan if there are buckets, else a static plan.

        Without shapes, compile the plan of each listed bucket. These plans stay in memory.
        """
        self._model.warmup(shapes)

    def release(self) -> None:
        """Free the working memory that no run is using. The weights stay, and the next run allocates it again."""
        self._model.release()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and the loaded plans to one file, which `chervil.load` opens."""
        self._model.save(path)

    def __repr__(self) -> str:
        return f"<Engine for {self._model.source.label} on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self._model,)


def compiled_model(engine: Engine) -> CompiledModel:
    """The internal interface, for `cli/` and `compat/`."""
    return engine._model  # noqa: SLF001
