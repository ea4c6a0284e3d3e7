"""InferenceSession: ONNX Runtime's calls and conventions over a compiled model."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from chervil.compat import errors
from chervil.compat.binding import IOBinding
from chervil.compat.interface import Interface, ModelMetadata, NodeArg
from chervil.compat.options import RunOptions, SessionOptions, config_of, expect_supported
from chervil.compat.providers import CPU, Choice, ProviderOptions, Providers, choose
from chervil.compat.values import OrtValue, Place, content_of, placed, wait_for
from chervil.errors import ChervilError, DeviceError, InputError, ModelError, UnsupportedError, listed
from chervil.formats.source import Source, open_source
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Options, Settings, checked_threads

_SHRINK_ARENA = "memory.enable_memory_arena_shrinkage"
_NO_CPU = "session.disable_cpu_ep_fallback"
# A process pool sends a session along with every task, so a worker that lacks its GPU keeps the last replacement.
_replacements: dict[bytes, CompiledModel] = {}


class InferenceSession:
    """A compiled model. Any number of threads may run it at once."""

    _model: CompiledModel
    _providers: dict[str, dict[str, str]]  # with their options

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        *,
        enable_fallback: int | str = 1,
        **_: Any,  # such as disabled_optimizers, which only tune ONNX Runtime
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            given = f"{type(sess_options).__module__}.{type(sess_options).__name__}"
            raise TypeError(f"sess_options must be a chervil.onnxruntime.SessionOptions, not a {given}")
        self._options = options = deepcopy(sess_options or SessionOptions())
        expect_supported(options)
        choice, self._source = choose(providers, provider_options), _opened(path_or_bytes)
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)  # clients read it
        self._is_strict = config_of(options).entries.get(_NO_CPU) == "1"
        self._may_fall_back, self._identity = int(enable_fallback) == 1, os.urandom(16)
        try:
            self._interface = Interface(self._source, config_of(options))
            self._settings = Settings(checked_threads(max(options.intra_op_num_threads, 0) or None))
        except errors.InvalidProtobuf:
            raise
        except ChervilError as error:
            raise errors.translated(error) from None
        self._on_cpu = Options(shapes=self._interface.fixed_shapes or None)
        self._start(choice)
        self._outputs = self._interface.outputs({info.name: info for info in self._model.outputs()})
        self._output_types = {port.name: port.type for port in self._outputs}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """These outputs, or all of them if none is named."""
        names = self._checked_names(output_names) if output_names else self._interface.output_names
        results = self._run(input_feed, run_options, False)
        return [results[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """The results are on the host, as in ONNX Runtime. An IO binding keeps them on a GPU."""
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
        iobinding._run(partial(self._run_bound, run_options))  # noqa: SLF001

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
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return deepcopy(self._providers)

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        choice = choose(providers, provider_options)
        if choice.cards or self._is_strict or not self._model.device.capabilities.is_host:
            self._start(choice)

    def enable_fallback(self) -> None:
        """When a GPU fails a run, the session moves to the CPU and tries again."""
        self._may_fall_back = True

    def disable_fallback(self) -> None:
        self._may_fall_back = False

    def end_profiling(self) -> str:
        """The profile's path, which is empty when profiling is off. A session refuses to have it on."""
        return ""

    def __getstate__(self) -> dict[str, Any]:
        """The model is revived later, since the other process may be a fork, which cannot use the GPU."""
        return {**self.__dict__, "_model": self._model.__reduce__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__, (revive, arguments) = state, state["_model"]
        try:
            self._model = self._with_free_scalars(revive(*arguments))
        except DeviceError as error:
            if next(iter(self._providers)) == CPU:
                raise
            if self._identity not in _replacements:
                self._expect_fallback(error)
                _replacements.clear()
                _replacements[self._identity] = self._compiled(self._on_cpu)
                _report_fallback(error, self._providers)
            self._model, self._providers = _replacements[self._identity], {CPU: {}}

    def _start(self, choice: Choice) -> None:
        refusal = None
        try:
            if choice.cards:
                try:
                    options = choice.applied_to(replace(self._on_cpu, strict=self._is_strict))
                    self._model, self._providers = self._compiled(options), choice.described(options)
                    return
                except (DeviceError, UnsupportedError) as error:
                    self._expect_fallback(refusal := error)
            elif self._is_strict:
                raise UnsupportedError(f"{_NO_CPU} is set, but the session's first provider is the CPU's")
            self._model, self._providers = self._compiled(self._on_cpu), {CPU: {}}
        except errors.ProviderFailed:
            raise
        except ChervilError as error:
            raise errors.translated(error) from None
        if refusal:
            _report_fallback(refusal, choice.providers)

    def _compiled(self, options: Options) -> CompiledModel:
        return self._with_free_scalars(CompiledModel(self._source, options, self._settings))

    def _with_free_scalars(self, model: CompiledModel) -> CompiledModel:
        """ONNX Runtime reads a declared rank of 0 as an unknown rank, and clients rely on it to pass [x] for x."""
        model.inputs.accept_any_rank(self._interface.scalars)
        return model

    def _expect_fallback(self, error: ChervilError) -> None:
        if self._is_strict or not self._may_fall_back:
            raise errors.ProviderFailed(str(error)) from None

    def _checked_names(self, output_names: Sequence[str]) -> Sequence[str]:
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list, such as [{output_names!r}]")
        for name in output_names:
            if name not in self._output_types:
                known = listed(map(repr, self._output_types))
                raise errors.InvalidInput(f"the model has no output {name!r}; it gives {known}")
        return output_names

    def _run(self, feed: Mapping[str, Any], options: RunOptions | None, stay: bool) -> Mapping[str, Any]:
        """With `stay`, a GPU's numeric results are left in its memory."""
        for value in feed.values():
            if type(value) is not np.ndarray:
                feed = self._converted(feed)
                break
        model = self._model
        try:
            return model.run(feed) if options is None and not stay else _run_with(model, feed, options, stay)
        except ChervilError as error:
            is_stopped = options is not None and options.terminate
            if model.device.capabilities.is_host or is_stopped or not isinstance(error, DeviceError | UnsupportedError):
                raise self._explained(error, feed) from None
            self._expect_fallback(failure := error)
        try:  # the session moves only if the CPU does better
            on_cpu = self._compiled(self._on_cpu)
            results = _run_with(on_cpu, feed, options, stay)
        except ChervilError as error:
            raise self._explained(error, feed) from None
        if self._model is model:
            _report_fallback(failure, self._providers)
            self._model, self._providers = on_cpu, {CPU: {}}
        return results

    def _run_bound(
        self, options: RunOptions | None, feed: Mapping[str, Any], places: Mapping[str, Place | None]
    ) -> dict[str, OrtValue]:
        """Each result is in its place, which is None for the host."""
        self._checked_names(list(places))
        results = self._run(feed, options, any(places.values()))
        return {name: placed(results[name], place, self._output_types[name]) for name, place in places.items()}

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
        wait_for(converted.values())
        return converted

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
        except (InputError, DeviceError):
            return errors.translated(error)
        return errors.translated(error, errors.NodeFailed)


def _run_with(model: CompiledModel, feed: Mapping[str, Any], options: RunOptions | None, stay: bool) -> dict[str, Any]:
    wrap, is_host = None, model.device.capabilities.is_host
    if stay and not is_host:
        from chervil.devices.gpu.mutable import MutableArray

        wrap = partial(MutableArray.of_output, model.device)
    if options is None:
        return model.run(feed, wrap=wrap)
    try:
        return model.run(feed, stop=lambda: options.terminate, wrap=wrap, stops_between_launches=is_host)
    finally:
        if config_of(options).entries.get(_SHRINK_ARENA):
            model.release()


def _report_fallback(error: ChervilError, providers: Mapping[str, object]) -> None:
    """On the standard output and with these words, as ONNX Runtime does."""
    print(f"EP Error: {error} using {list(providers)}\nFalling back to {[CPU]} and retrying.")


def _opened(model: object) -> Source:
    if not isinstance(model, str | bytes | os.PathLike):
        raise TypeError(f"expected a path or bytes, but got {type(model).__name__}")
    try:
        return open_source(model)
    except ModelError as error:
        raise (errors.InvalidProtobuf if os.path.exists(model) else errors.NoSuchFile)(str(error)) from None
