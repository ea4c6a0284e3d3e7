"""IOBinding: inputs and outputs in the caller's memory, on the host or on a GPU."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from functools import cache
from typing import Any

from chervil.compat import values
from chervil.compat.errors import InvalidCall
from chervil.compat.values import OrtValue, Place, content_of, describe, place_of, tensor_of, value_at


class IOBinding:
    """Bound inputs are read where they lie at each run, and results are copied into the outputs' bound memory."""

    def __init__(self, session: Any) -> None:
        self._input_names: Collection[str] = session._model.inputs.declared  # noqa: SLF001
        self._place_of = cache(place_of)  # a decoder's client binds a hundred tensors for each token
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | Place | None] = {}  # a place, or None for the host, gets new memory
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise InvalidCall(f"the model has no input {name!r}")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_cpu_input(name, value_at(self._place_of(device_type, device_id), buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        place = self._place_of(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name], self._results[name] = place, OrtValue(None)
        elif element_type is None or shape is None:
            raise ValueError(f"output {name!r} is bound to an address, so it needs an element_type and a shape")
        else:
            self.bind_ortvalue_output(name, value_at(place, buffer_ptr, element_type, shape))

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return list(self._results.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [x.numpy() if values.place_of_value(x) else deepcopy(content_of(x)) for x in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Waits for the work that may use the bound memory. A run does so itself."""
        with values.as_invalid_call():
            values.wait_for(content_of(x) for x in self._inputs.values() if isinstance(x, OrtValue))

    def synchronize_outputs(self) -> None:
        with values.as_invalid_call():
            values.wait_for(map(content_of, self._results.values()))

    @property
    def _iobinding(self) -> "IOBinding":
        """ONNX Runtime's binding wraps a native one, from which clients take the outputs."""
        return self

    def _run(self, run: Callable[[dict[str, Any], Mapping[str, Place | None]], dict[str, OrtValue]]) -> None:
        """Nothing is written unless every result fits its memory."""
        if not self._outputs:
            raise InvalidCall("no output is bound")
        bound = {name: x for name, x in self._outputs.items() if isinstance(x, OrtValue)}
        places = {name: values.place_of_value(x) if isinstance(x, OrtValue) else x for name, x in self._outputs.items()}
        with values.as_invalid_call():
            results = run(self._inputs, places)
            values.wait_for(map(content_of, results.values()))
        pairs = {name: (tensor_of(target), tensor_of(results[name])) for name, target in bound.items()}
        for name, (target, result) in pairs.items():
            if (result.dtype, result.shape) != (target.dtype, target.shape) or not values.is_writable(target):
                raise InvalidCall(f"output {name!r} is {describe(result)}, but is bound to {describe(target)}")
        values.write(list(pairs.values()))
        self._results = results | bound
