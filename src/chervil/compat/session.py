"""InferenceSession: ONNX Runtime's calls and conventions over a compiled model."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from chervil.compat import errors
from chervil.compat.environment import CPU_PROVIDER, Providers, check_providers
from chervil.compat.interface import Interface, ModelMetadata, NodeArg
from chervil.compat.options import RunOptions, SessionOptions, config_of, expect_supported
from chervil.compat.values import IOBinding, OrtValue, content_of
from chervil.errors import ChervilError, InputError, ModelError, listed
from chervil.formats.source import Source, open_source
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Options, Settings, checked_threads

_SHRINK_ARENA = "memory.enable_memory_arena_shrinkage"


class InferenceSession:
    """A compiled model. Any number of threads may run it at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **_: Any,  # such as disabled_optimizers, which only tune ONNX Runtime
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            given = f"{type(sess_options).__module__}.{type(sess_options).__name__}"
            raise TypeError(f"sess_options must be a chervil.onnxruntime.SessionOptions, not a {given}")
        self._options = options = deepcopy(sess_options or SessionOptions())
        expect_supported(options)
        check_providers(providers, provider_options)
        source = _opened(path_or_bytes)
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)  # clients read it
        try:
            self._interface = interface = Interface(source, config_of(options))
            threads = checked_threads(max(options.intra_op_num_threads, 0) or None)
            self._model = CompiledModel(source, Options(shapes=interface.fixed_shapes or None), Settings(threads))
        except errors.InvalidProtobuf:
            raise
        except ChervilError as error:
            raise errors.translated(error) from None
        self._outputs = interface.outputs({info.name: info for info in self._model.outputs()})
        self._output_types = {port.name: port.type for port in self._outputs}
        self._free_scalars()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """These outputs, or all of them if none is named."""
        if not output_names:
            output_names = self._interface.output_names
        elif isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, such as [{output_names!r}]")
        else:
            for name in output_names:
                if name not in self._output_types:
                    known = listed(map(repr, self._output_types))
                    raise errors.InvalidInput(f"the model has no output {name!r}; it gives {known}")
        feed = input_feed
        for value in feed.values():
            if type(value) is not np.ndarray:
                feed = self._converted(feed)
                break
        try:
            results = self._model.run(feed) if run_options is None else self._run_watched(feed, run_options)
        except ChervilError as error:
            raise self._explained(error, feed) from None
        return [results[name] for name in output_names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        names = output_names or self._interface.output_names
        results = self.run(names, input_dict_ort_values, run_options)
        return [OrtValue(result, self._output_types[name]) for name, result in zip(names, results)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on a new thread, which then calls `callback(outputs, user_data, error)`. An empty error is success."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                results, message = self.run(output_names, feed, run_options), ""
            except Exception as error:  # whoever waits for the callback must get one
                results, message = [], str(error) or repr(error)
            callback(results, user_data, message)

        self._expect_complete(input_feed)
        threading.Thread(target=work, args=(dict(input_feed),)).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(partial(self.run_with_ort_values, run_options=run_options))  # noqa: SLF001

    def get_inputs(self) -> list[NodeArg]:
        return list(self._interface.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._interface.initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._interface.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Providers = None, provider_options: Sequence[dict[Any, Any]] | None = None
    ) -> None:
        check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """With one provider, there is none to fall back to after a failed run."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """The profile's path, which is empty when profiling is off. A session refuses to have it on."""
        return ""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        self._free_scalars()

    def _free_scalars(self) -> None:
        """ONNX Runtime reads a declared rank of 0 as an unknown rank, and clients rely on it to pass [x] for x."""
        self._model.inputs.accept_any_rank(self._interface.scalars)

    def _converted(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """None stands for an input that is not given, and a list is cast to the input's type whatever it holds."""
        converted, declared = {}, self._model.inputs.declared
        for name, value in feed.items():
            if isinstance(value, OrtValue):
                value = content_of(value)
            elif isinstance(value, list) and name in declared and declared[name].kind == "tensor":
                try:
                    value = np.array(value, declared[name].dtype)
                except (TypeError, ValueError, OverflowError) as error:
                    raise errors.InvalidCall(f"input {name!r} cannot be made from this list: {error}") from None
            if value is not None:
                converted[name] = value
        return converted

    def _run_watched(self, feed: Mapping[str, Any], options: RunOptions) -> Mapping[str, Any]:
        try:
            return self._model.run(feed, stop=lambda: options.terminate)
        finally:
            if config_of(options).entries.get(_SHRINK_ARENA):
                self._model.release()

    def _expect_complete(self, feed: Mapping[str, Any]) -> None:
        required = (port.name for port in self._interface.inputs if not port.type.startswith("optional"))
        if missing := [name for name in required if name not in feed]:
            raise errors.MissingInput(f"missing input {listed(map(repr, missing))}") from None

    def _explained(self, error: ChervilError, feed: Mapping[str, Any]) -> ChervilError:
        """ONNX Runtime's class tells a feed that breaks the declarations from one on which a node fails."""
        self._expect_complete(feed)
        inputs = self._model.inputs
        try:
            inputs.expect_shapes({name: array.shape for name, array in zip(*inputs.arrays(feed))})
        except InputError:
            return errors.translated(error)
        return errors.translated(error, errors.NodeFailed)


def _opened(model: object) -> Source:
    if not isinstance(model, str | bytes | os.PathLike):
        raise TypeError(f"expected a path or bytes, but got {type(model).__name__}")
    try:
        return open_source(model)
    except ModelError as error:
        raise (errors.InvalidProtobuf if os.path.exists(model) else errors.NoSuchFile)(str(error)) from None
