"""InferenceSession: ONNX Runtime's calls and conventions over a compiled model."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from chervil.compat import errors
from chervil.compat.allocators import OrtDeviceMemoryType, OrtMemoryInfo
from chervil.compat.binding import IOBinding
from chervil.compat.environment import process
from chervil.compat.ep_devices import OrtEpDevice, ep_device
from chervil.compat.feeds import converted
from chervil.compat.interface import Interface, ModelMetadata, NodeArg
from chervil.compat.loading import configured, opened
from chervil.compat.options import RunOptions, SessionOptions, config_of, providers_of, snapshot
from chervil.compat.providers import CPU, Choice, ProviderOptions, Providers, choose
from chervil.compat.values import OrtValue, Place, placed
from chervil.devices.timing import Timing
from chervil.errors import ChervilError, DeviceError, InputError, UnsupportedError, listed
from chervil.forking import cached_property
from chervil.runtime.model import CompiledModel
from chervil.runtime.options import Options, Settings, checked_threads

if TYPE_CHECKING:
    from chervil.compat.profiling import Profile

_SHRINK_ARENA = "memory.enable_memory_arena_shrinkage"
_NO_CPU = "session.disable_cpu_ep_fallback"
# A process pool sends a session along with every task, so a worker that lacks its GPU keeps the last replacement.
_replacements: dict[bytes, CompiledModel] = {}


class InferenceSession:
    """A compiled model. Any number of threads may run it at once.

    Clients read ONNX Runtime's private attributes, such as `_providers` and `_model_path`, so those keep their names.
    """

    _model: CompiledModel
    _providers: list[str]
    _provider_options: dict[str, dict[str, str]]
    _profile: "Profile | None" = None
    _profiling_start_time_ns = 0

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
        began = perf_counter()
        self._sess_options = options = snapshot(sess_options or SessionOptions())
        source, config = opened(path_or_bytes), config_of(options)
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._is_strict, self._given = config.entries.get(_NO_CPU) == "1", None if self._model_path else source.main
        self._enable_fallback, self._identity = int(enable_fallback) == 1, os.urandom(16)
        threads = options.intra_op_num_threads if options.use_per_session_threads else process.threads
        with errors.translating():
            self._interface = Interface(source, config)
            self._source = configured(source, config)
            self._settings = Settings(checked_threads(max(threads, 0) or None))
        if config.is_cancelled:
            raise errors.ModelLoadCanceled(f"the options cancelled the loading of {source.label}")
        self._on_cpu, loaded = Options(shapes=self._interface.fixed_shapes or None), perf_counter()
        if not providers:
            providers, provider_options = providers_of(config, self._interface.metadata.custom_metadata_map), None
        try:
            choice = choose(providers, provider_options)
        except ValueError as error:
            if not self._enable_fallback or self._is_strict:
                raise
            choice = Choice()
            _report_fallback(error, providers)
        self._start(choice)
        if options.optimized_model_filepath:
            from chervil.compat.optimized_model import write_optimized

            with errors.translating():
                write_optimized(self._source, options, self._interface.fixed_shapes)
        if options.enable_profiling:
            from chervil.compat.profiling import Profile

            self._profile = Profile(options.profile_file_prefix, began)
            self._profile.add_span("model_loading_uri" if self._model_path else "model_loading_array", began, loaded)
            self._profile.add_span("session_initialization", loaded)
            self._profiling_start_time_ns = self._profile.start_time_ns
        self._inputs_meta, self._overridable_initializers = self._interface.inputs, self._interface.initializers
        self._model_meta = self._interface.metadata
        self._outputs_meta = self._interface.outputs({info.name: info for info in self._model.outputs()})
        self._output_types = {port.name: port.type for port in self._outputs_meta}

    def run(
        self, output_names: Iterable[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """These outputs, or all of them if none is named."""
        names = self._interface.output_names if output_names is None else self._checked_names(output_names)
        results = self._run(input_feed, run_options, False)
        return [results[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """The results are on the host, as in ONNX Runtime. An IO binding keeps them on a GPU."""
        names = self._checked_names(output_names or ())
        results = self.run(names, input_dict_ort_values, run_options)
        return [OrtValue(result, self._output_types[name]) for name, result in zip(names, results)]

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on a new thread, which then calls `callback(outputs, user_data, error)`. An empty error is success."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                results, message = self.run(names, feed, run_options), ""
            except Exception as error:  # whoever waits for the callback must get one
                results, message = [], str(error) or repr(error)
            callback(results, user_data, message)

        self._expect_complete(input_feed)
        names = output_names if isinstance(output_names, str | None) else list(output_names)
        threading.Thread(target=work, args=(dict(input_feed),)).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(partial(self._run_bound, run_options))  # noqa: SLF001

    def get_inputs(self) -> list[NodeArg]:
        return list(self._interface.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._interface.initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._interface.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._provider_options)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return deepcopy(self._provider_options)

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        choice = choose(providers, provider_options)
        if choice.cards or self._is_strict or not self._model.device.capabilities.is_host:
            self._start(choice)

    def enable_fallback(self) -> None:
        """When a GPU fails a run, the session moves to the CPU and tries again."""
        self._enable_fallback = True

    def disable_fallback(self) -> None:
        self._enable_fallback = False

    def end_profiling(self) -> str:
        """Writes the profile and gives its path, which is empty when profiling is off."""
        profile, self._profile = self._profile, None
        return profile.end() if profile else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        return [self._ep_device()] * len(self._inputs_meta)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [self._ep_device().memory_info(OrtDeviceMemoryType.DEFAULT)] * len(self._inputs_meta)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [self._ep_device().memory_info(OrtDeviceMemoryType.DEFAULT)] * len(self._outputs_meta)

    def get_tuning_results(self) -> list[dict[str, Any]]:
        """These are about ONNX Runtime's own kernels, so there are none."""
        return []

    def set_tuning_results(self, results: Sequence[dict[str, Any]], *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise errors.InvalidCall("ONNX Runtime's tuning results do not apply to Chervil's kernels")

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """They only tune ONNX Runtime's providers."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Chervil's CUDA graphs never hold a binding's memory."""

    @cached_property
    def _model_bytes(self) -> bytes | None:
        return None if self._given is None else bytes(self._given.read())

    def __getstate__(self) -> dict[str, Any]:
        """The model is unpickled later, since the other process may be a fork, which cannot use the GPU."""
        return {**self.__dict__, "_model": self._model.__reduce__(), "_profile": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__, (unpickle, arguments) = state, state["_model"]
        try:
            self._model = self._with_free_scalars(unpickle(*arguments))
        except DeviceError as error:
            if self._providers[0] == CPU:
                raise
            if self._identity not in _replacements:
                self._expect_fallback(error)
                _replacements.clear()
                _replacements[self._identity] = self._compiled(self._on_cpu)
                _report_fallback(error, self._providers)
            self._adopt(_replacements[self._identity], {CPU: {}})

    def _start(self, choice: Choice) -> None:
        refusal = None
        try:
            if choice.cards:
                try:
                    options = choice.applied_to(replace(self._on_cpu, strict=self._is_strict))
                    self._adopt(self._compiled(options), choice.described(options))
                    return
                except (DeviceError, UnsupportedError) as error:
                    self._expect_fallback(refusal := error)
            elif self._is_strict:
                raise UnsupportedError(f"{_NO_CPU} is set, but the session's first provider is the CPU's")
            self._adopt(self._compiled(self._on_cpu), {CPU: {}})
        except errors.ProviderFailed:
            raise
        except ChervilError as error:
            if isinstance(error, UnsupportedError) and (libraries := config_of(self._sess_options).libraries):
                note = f"Chervil cannot load the custom operators of {listed(map(repr, libraries))}"
                raise errors.Unsupported(f"{error}\n{note}: they are built against ONNX Runtime itself") from None
            raise errors.translated(error) from None
        if refusal:
            _report_fallback(refusal, list(choice.providers))

    def _adopt(self, model: CompiledModel, providers: dict[str, dict[str, str]]) -> None:
        self._model, self._providers, self._provider_options = model, list(providers), providers

    def _ep_device(self) -> OrtEpDevice:
        provider, options = next(iter(self._provider_options.items()))
        return ep_device(provider, int(options.get("device_id", 0)))

    def _compiled(self, options: Options) -> CompiledModel:
        return self._with_free_scalars(CompiledModel(self._source, options, self._settings))

    def _with_free_scalars(self, model: CompiledModel) -> CompiledModel:
        """ONNX Runtime reads a declared rank of 0 as an unknown rank, and clients rely on it to pass [x] for x."""
        model.inputs.accept_any_rank(self._interface.scalars)
        return model

    def _expect_fallback(self, error: ChervilError) -> None:
        if self._is_strict or not self._enable_fallback:
            raise errors.ProviderFailed(str(error)) from None

    def _checked_names(self, output_names: Iterable[str]) -> list[str]:
        """None of them stands for all."""
        if isinstance(output_names, str) and output_names:
            raise TypeError(f"output_names must be a list, such as [{output_names!r}]")
        names = list(output_names)
        for name in names:
            if name not in self._output_types:
                known = listed(map(repr, self._output_types))
                raise errors.InvalidInput(f"the model has no output {name!r}; it gives {known}")
        return names or self._interface.output_names

    def _run(self, feed: Mapping[str, Any], options: RunOptions | None, keep_on_device: bool) -> Mapping[str, Any]:
        """With `keep_on_device`, a GPU's numeric results are left in its memory."""
        for value in feed.values():
            if type(value) is not np.ndarray:
                feed = converted(feed, self._model.inputs, self._interface.unread)
                break
        model = self._model
        try:
            if options is None and not keep_on_device and self._profile is None:
                return model.run(feed)
            return self._run_on(model, self._providers[0], feed, options, keep_on_device)
        except ChervilError as error:
            is_stopped = options is not None and options.terminate
            if model.device.capabilities.is_host or is_stopped or not isinstance(error, DeviceError | UnsupportedError):
                raise self._explained(error, feed) from None
            self._expect_fallback(failure := error)
        try:  # the session moves only if the CPU does better
            on_cpu = self._compiled(self._on_cpu)
            results = self._run_on(on_cpu, CPU, feed, options, keep_on_device)
        except ChervilError as error:
            raise self._explained(error, feed) from None
        if self._model is model:
            _report_fallback(failure, self._providers)
            self._adopt(on_cpu, {CPU: {}})
        return results

    def _run_on(
        self,
        model: CompiledModel,
        provider: str,
        feed: Mapping[str, Any],
        options: RunOptions | None,
        keep_on_device: bool,
    ) -> dict[str, Any]:
        if (profile := self._profile) is None:
            return _run_with(model, feed, options, keep_on_device, None)
        began, timings = perf_counter(), list[Timing]()
        results = _run_with(model, feed, options, keep_on_device, timings)
        profile.add_run(began, timings, provider)
        return results

    def _run_bound(
        self, options: RunOptions | None, feed: Mapping[str, Any], places: Mapping[str, Place | None]
    ) -> dict[str, OrtValue]:
        """Each result is in its place, which is None for the host."""
        self._checked_names(list(places))
        results = self._run(feed, options, any(places.values()))
        return {name: placed(results[name], place, self._output_types[name]) for name, place in places.items()}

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


def _run_with(
    model: CompiledModel,
    feed: Mapping[str, Any],
    options: RunOptions | None,
    keep_on_device: bool,
    timings: list[Timing] | None,
) -> dict[str, Any]:
    wrap, is_host = None, model.device.capabilities.is_host
    if keep_on_device and not is_host:
        from chervil.devices.gpu.mutable import MutableArray

        wrap = partial(MutableArray.of_output, model.device)
    if options is None:
        return model.run(feed, wrap=wrap, timings=timings)
    try:
        return model.run(
            feed, stop=lambda: options.terminate, wrap=wrap, stops_between_launches=is_host, timings=timings
        )
    finally:
        if config_of(options).entries.get(_SHRINK_ARENA):
            model.release()


def _report_fallback(error: Exception, providers: object) -> None:
    """On the standard output and with these words, as ONNX Runtime does."""
    print(f"EP Error: {error} using {providers}\nFalling back to {[CPU]} and retrying.")
