"""What `benchmarks.compiled` measures. Each case is Chervil and PyTorch in one process, with their data on the GPU."""

import statistics
import time
from itertools import cycle

import numpy as np
import torch

import chervil
from benchmarks import cases, networks, torch_networks
from chervil.api.engine import compiled_model
from chervil.cli.agreement import max_error
from chervil.cli.subprocess_runner import time_runs

_TURN_SECONDS = 0.1
_WARM_UP_RUNS = 4  # either side makes its CUDA graph in the second or third
_MAX_COMPARED = 1 << 22
_TOY_DECODER = {"layers": 1, "heads": 2, "vocabulary": 1000}
_DECODER = {"layers": 12, "heads": 12, "vocabulary": 32000}
# Each one's two definitions, and the arguments that make it a toy.
_ENCODERS = {
    "resnet50": (networks.resnet50, torch_networks.ResNet, {"stages": ((8, 2, 2),), "pixels": 32}),
    "vit": (networks.vit, torch_networks.Vit, {"layers": 1, "heads": 2, "pixels": 32}),
    "bert": (networks.bert, torch_networks.Bert, {"layers": 1, "heads": 2}),
}


class Race:
    """Compiles both sides and compares their answers. A side is a function that gives the output of one run."""

    @torch.no_grad()
    def __init__(self, case, device, torch_device, is_toy):
        self.case, self.device, self.torch_device, self.is_toy = case, device, torch.device(torch_device), is_toy
        # The older of PyTorch's two sets of switches sets both, and Inductor reads either, by its release.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = case.precision == "tf32"
        torch.backends.cudnn.benchmark = True
        if self.torch_device.index:
            torch.cuda.set_device(self.torch_device)
        self._ours, self._theirs = {"decoder": self._decoder, "matmul": self._matmul}.get(case.model, self._encoder)()
        self.difference = max(self._compared() for _ in range(_WARM_UP_RUNS))
        is_graphed = self.torch_device.type == "cuda" and case.model != "matmul"
        if is_graphed and torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
            raise RuntimeError("torch.compile left out its CUDA graphs")

    @torch.no_grad()
    def medians(self, seconds):
        """Of Chervil's runs and of PyTorch's, which take short turns. A run ends when the GPU has finished it."""
        waits = self._synchronize, torch.get_device_module(self.torch_device).synchronize
        sides = [(self._ours, waits[0], []), (self._theirs, waits[1], [])]
        end = time.perf_counter() + 2 * seconds
        while not sides[0][2] or time.perf_counter() < end:
            for run, wait, times in sides:
                times += time_runs(lambda run=run, wait=wait: (run(), wait()), min(seconds, _TURN_SECONDS))
        return [statistics.median(times) for _, _, times in sides]

    def _compared(self):
        ours, theirs = self._ours().numpy(), self._theirs().cpu().numpy()
        step = theirs.size // _MAX_COMPARED | 1  # odd, so that every row and column has a part
        return max_error({"y": ours.ravel()[::step]}, {"y": theirs.ravel()[::step]})

    def _engine(self, model, **options):
        engine = chervil.compile(model, self.device, strict=True, threads=2, **options)
        self._synchronize = compiled_model(engine).device.synchronize
        return engine

    @property
    def _precision(self):
        return "exact" if self.case.precision == "fp32" else self.case.precision

    def _compiled(self, module):
        module.to(self.torch_device, torch.float16 if self.case.precision == "fp16" else torch.float32)
        return torch.compile(module.eval(), mode="reduce-overhead", fullgraph=True, dynamic=False)

    def _on_both(self, feed):
        ours = {name: chervil.tensor(x, self.device) for name, x in feed.items()}
        return ours, {name: torch.from_numpy(x).to(self.torch_device) for name, x in feed.items()}

    def _encoder(self):
        build, in_torch, toy = _ENCODERS[self.case.model]
        model, batch = build(**(sizes := toy if self.is_toy else {})), self.case.batch
        if self.case.model == "bert":
            feed = cases.sentences(batch, 8 if self.is_toy else 128)
        else:
            pixels = sizes.get("pixels", 224)
            feed = {name: x[..., :pixels, :pixels].copy() for name, x in cases.images(batch).items()}
        engine = self._engine(model, precision=self._precision, shapes={name: x.shape for name, x in feed.items()})
        module, name = self._compiled(in_torch(torch_networks.weights_of(model), **sizes)), engine.outputs[0].name
        ours, theirs = self._on_both(feed)
        return lambda: engine.run(ours, as_tensors=True)[name], lambda: module(**theirs)

    def _decoder(self):
        """A run is one token. After `steps` of them, both sides return to the first, which has `length` before it."""
        sizes, length, steps = (_TOY_DECODER, 5, 3) if self.is_toy else (_DECODER, 512, 128)
        model, random = networks.decoder(**sizes), np.random.default_rng(0)
        names = [f"{layer}.{part}" for layer in range(sizes["layers"]) for part in ("key", "value")]
        past = {f"past_key_values.{x}": random.standard_normal((1, sizes["heads"], length, 64), "f") for x in names}
        shapes = {"input_ids": (1, 1)} | dict.fromkeys(past, (1, sizes["heads"], None, 64))
        engine = self._engine(model, precision=self._precision, shapes=shapes)
        state = engine.state({f"present.{x}": f"past_key_values.{x}" for x in names})
        caches = map(torch.from_numpy, past.values())
        module = self._compiled(torch_networks.Decoder(torch_networks.weights_of(model), caches, length + steps))
        tokens = random.integers(0, 1000, (steps, 1, 1))
        our_feeds, their_feeds = zip(*[self._on_both({"input_ids": token}) for token in tokens])
        our_feeds[0].update(self._on_both(past)[0])
        for step, feed in enumerate(their_feeds):
            feed["position"] = torch.tensor([length + step], device=self.torch_device)
        our_turns, their_turns = cycle(our_feeds), cycle(their_feeds)

        def ours():
            if (feed := next(our_turns)) is our_feeds[0]:
                state.reset()
            return engine.run(feed, state=state, as_tensors=True)["logits"]

        return ours, lambda: module(**next(their_turns))

    def _matmul(self):
        size = 64 if self.is_toy else 8192
        engine = self._engine(model := networks.half_matmul(size))
        weights = next(torch_networks.weights_of(model)).to(self.torch_device)
        ours, theirs = self._on_both({"x": np.random.default_rng(1).standard_normal((size, size), "f").astype("e")})
        return lambda: engine.run(ours, as_tensors=True)["y"], lambda: torch.matmul(theirs["x"], weights)
