"""Networks with seeded weights and the interfaces of those clients' models that cannot be downloaded everywhere."""

import warnings

import torch
from torch import nn
from torch.nn import functional


def _export(network, shape, path, outputs, axes=None):
    with warnings.catch_warnings(action="ignore"):
        arguments = {"input_names": ["input.1"], "output_names": outputs, "dynamic_axes": axes}
        torch.onnx.export(network.eval(), torch.zeros(shape), path, opset_version=11, dynamo=False, **arguments)


def _layer(inputs, outputs, stride=1, dilation=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class _Detector(nn.Module):
    """As SCRFD: scores, boxes and five landmarks, for two anchors at each of three strides."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(_layer(3, 16, 2), _layer(16, 24, 2))
        self.stages = nn.ModuleList(_layer(24, 24, 2) for _ in range(3))
        self.heads = nn.ModuleList(nn.Conv2d(24, 2 * width, 3, padding=1) for width in (1, 4, 10))

    def forward(self, x):
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        for fine in (2, 1):
            levels[fine] = levels[fine] + functional.interpolate(levels[fine + 1], levels[fine].shape[2:])
        scores, boxes, points = (
            [head(level).permute(2, 3, 0, 1).reshape(-1, head.out_channels // 2) for level in levels[1:]]
            for head in self.heads
        )
        return *(x.sigmoid() for x in scores), *(x.abs() + 2 for x in boxes), *points


class _NestedU(nn.Module):
    """As U²-Net: a fused saliency map, and then one from each of six depths."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(_layer(16 if n else 3, 16, dilation=1 + n // 4) for n in range(6))
        self.up = nn.ModuleList(_layer(32, 16) for _ in range(5))
        self.sides, self.fuse = nn.ModuleList(nn.Conv2d(16, 1, 3, padding=1) for _ in range(6)), nn.Conv2d(6, 1, 1)

    def forward(self, image):
        def resized(x, like):
            return functional.interpolate(x, like.shape[2:], mode="bilinear")

        maps = [self.down[0](image)]
        for layer in self.down[1:]:
            maps.append(layer(functional.max_pool2d(maps[-1], 2, ceil_mode=True)))
        for n in reversed(range(5)):
            maps[n] = self.up[n](torch.cat([resized(maps[n + 1], maps[n]), maps[n]], 1))
        sides = [resized(side(x), image) for side, x in zip(self.sides, maps)]
        return [x.sigmoid() for x in (self.fuse(torch.cat(sides, 1)), *sides)]


def write_face_models(folder):
    torch.manual_seed(0)
    names = [f"{kind}_{stride}" for kind in ("score", "bbox", "kps") for stride in (8, 16, 32)]
    _export(_Detector(), (1, 3, 640, 640), folder / "detection.onnx", names, {"input.1": {2: "?", 3: "?"}})
    layers = [_layer(a, b, 2, activation=nn.PReLU) for a, b in ((3, 16), (16, 32), (32, 64), (64, 64))]
    arcface = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.BatchNorm1d(512))
    _export(arcface, (1, 3, 112, 112), folder / "recognition.onnx", ["embedding"], {"input.1": {0: "None"}})


def write_saliency_model(path):
    torch.manual_seed(0)
    _export(_NestedU(), (1, 3, 320, 320), path, [f"map_{n}" for n in range(7)])
