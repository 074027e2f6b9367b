"""The same networks in PyTorch. Their weights are their own, so only their time is compared."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bench.inputs import token_ids
from bench.models import dense_in_torch, sizes, transformers_in_torch

_TORCHVISION = {
    "MobileNetV3Small": "mobilenet_v3_small",
    "ConvNeXtTiny": "convnext_tiny",
    "ResNet50": "resnet50",
    "DenseNet121": "densenet121",
}


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Function(nn.Module):
    def __init__(self, f: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.f = f

    def forward(self, x: Tensor) -> Tensor:
        return self.f(x)


class UNet(nn.Module):
    def __init__(self, inputs: int = 1, widths: tuple[int, ...] = sizes.UNET_WIDTHS) -> None:
        super().__init__()
        width, *below = widths

        def block(inputs: int) -> nn.Module:
            convs = (nn.Conv3d(n, width, 3, padding=1, bias=False) for n in (inputs, width))
            return nn.Sequential(
                *(m for conv in convs for m in (conv, nn.BatchNorm3d(width), nn.ReLU()))
            )

        self.down, self.below = block(inputs), None
        if below:
            up = nn.ConvTranspose3d(below[0], width, 2, 2)
            self.below = nn.Sequential(nn.MaxPool3d(2), UNet(width, tuple(below)), up)
            self.up = block(2 * width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return self.up(torch.cat([x, self.below(x)], 1)) if self.below else x


def pool_former() -> nn.Module:
    layers: list[nn.Module] = []
    mixer, inputs = Function(lambda h: F.avg_pool2d(h, 3, 1, 1, count_include_pad=False) - h), 3
    for stage, (width, depth) in enumerate(sizes.POOLFORMER_STAGES):
        window, stride = (3, 2) if stage else (7, 4)
        layers.append(nn.Conv2d(inputs, width, window, stride, (window - stride + 1) // 2))
        for _ in range(depth):
            mlp = nn.Conv2d(width, 4 * width, 1), nn.GELU("tanh"), nn.Conv2d(4 * width, width, 1)
            layers += [
                Residual(nn.GroupNorm(1, width), mixer),
                Residual(nn.GroupNorm(1, width), *mlp),
            ]
        inputs = width
    head = (
        nn.GroupNorm(1, inputs),
        Function(lambda x: x.mean((2, 3))),
        nn.Linear(inputs, sizes.CLASSES),
    )
    return nn.Sequential(*layers, *head)


class Ssim(nn.Module):
    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.image = nn.Parameter(torch.rand_like(image))
        self.taps = torch.softmax(-0.5 * (torch.arange(-5.0, 6, device=image.device) / 1.5) ** 2, 0)

    def forward(self, b: Tensor) -> Tensor:
        def blur(x: Tensor) -> Tensor:
            taps = self.taps.expand(3, 1, 1, 11)
            return F.conv2d(F.conv2d(x, taps, groups=3), taps.mT, groups=3)

        a = self.image
        mean_a, mean_b = blur(a), blur(b)
        product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
        covariance, variances = blur(a * b) - product, blur(a * a) + blur(b * b) - squares
        score = (
            (2 * product + 1e-4) * (2 * covariance + 9e-4) / ((squares + 1e-4) * (variances + 9e-4))
        )
        return score.mean((1, 2, 3))


class GraphNetwork(nn.Module):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        count, width = x.shape

        def mlp(inputs: int) -> nn.Module:
            return nn.Sequential(
                nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width)
            )

        self.encode, self.decode = mlp(width), nn.Linear(width, sizes.CLASSES)
        self.edges, self.nodes = (
            nn.ModuleList(mlp(2 * width) for _ in range(sizes.MESSAGE_STEPS)) for _ in range(2)
        )
        self.ends = torch.randint(count, (2, sizes.EDGES["graph network"]), device=x.device)

    def forward(self, x: Tensor) -> Tensor:
        x = self.encode(x)
        for edge, node in zip(self.edges, self.nodes, strict=True):
            messages = edge(torch.cat([x.index_select(0, end) for end in self.ends], -1))
            x = x + node(
                torch.cat([x, torch.zeros_like(x).index_add(0, self.ends[1], messages)], -1)
            )
        return self.decode(x)


class GraphAttention(nn.Module):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        count, width = x.shape
        self.mixes, self.sent, self.received = (
            nn.ModuleList(nn.Linear(width, n) for _ in range(sizes.MESSAGE_STEPS))
            for n in (width, sizes.HEADS, sizes.HEADS)
        )
        self.decode = nn.Linear(width, sizes.CLASSES)
        self.ends = torch.randint(count, (2, sizes.EDGES["graph attention"]), device=x.device)

    def forward(self, x: Tensor) -> Tensor:
        senders, receivers = self.ends

        def summed(terms: Tensor) -> Tensor:
            return terms.new_zeros(len(x), terms.shape[1]).index_add(0, receivers, terms)

        for mix, sent, received in zip(self.mixes, self.sent, self.received, strict=True):
            h = mix(x)
            scores = sent(h).index_select(0, senders) + received(h).index_select(0, receivers)
            scores = F.leaky_relu(scores, 0.2).exp()
            shares = scores / summed(scores).index_select(0, receivers)
            messages = (
                h.index_select(0, senders).unflatten(1, (sizes.HEADS, -1)) * shares[..., None]
            )
            x = F.elu(summed(messages.flatten(1)))
        return self.decode(x)


class FeaturePyramid(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths, width = sizes.PYRAMID_WIDTHS, sizes.PYRAMID_WIDTH
        pairs = zip((3, *widths), widths, strict=False)
        self.encoder = nn.ModuleList(nn.Conv2d(*pair, 3, 2, 1) for pair in pairs)
        self.laterals = nn.ModuleList(nn.Conv2d(n, width, 1) for n in widths[:0:-1])
        self.heads = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in widths[1:])
        self.classify = nn.Conv2d(width, sizes.PIXEL_CLASSES, 1)

    def forward(self, image: Tensor) -> Tensor:
        def resized(x: Tensor, like: Tensor, mode: str) -> Tensor:
            return (
                x if x.shape[2:] == like.shape[2:] else F.interpolate(x, like.shape[2:], mode=mode)
            )

        maps = [image]
        for conv in self.encoder:
            maps.append(conv(maps[-1]).relu())
        levels: list[Tensor] = []
        for lateral, x in zip(self.laterals, maps[:1:-1], strict=True):
            levels.append(lateral(x) + resized(levels[-1], x, "nearest") if levels else lateral(x))
        heads = (head(x).relu() for head, x in zip(self.heads, levels, strict=True))
        merged = sum(resized(x, levels[-1], "bilinear") for x in heads)
        return resized(self.classify(merged), image, "bilinear")


def mnist() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.Dropout(0.025), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AvgPool2d(2), nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(3136, 256), nn.Dropout(0.025), nn.ReLU()),
        nn.Linear(256, sizes.CLASSES),
    )


def transformer(width: int) -> nn.Module:
    heads, depth = [sizes.HEADS, sizes.KEY_HEADS, sizes.KEY_HEADS], width // sizes.HEADS

    def attend(x: Tensor) -> Tensor:
        q, k, v = x.unflatten(-1, (-1, depth)).transpose(1, 2).split(heads, 1)
        return (
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            .transpose(1, 2)
            .flatten(2)
        )

    layers = []
    for _ in range(sizes.LAYERS):
        attention = nn.Linear(width, sum(heads) * depth), Function(attend), nn.Linear(width, width)
        mlp = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        layers += [Residual(nn.RMSNorm(width), *branch) for branch in (attention, mlp)]
    return nn.Sequential(
        *layers, nn.Linear(width, sizes.CLASSES), Function(lambda x: x.flatten(0, 1))
    )


def recurrent(kind: Any, width: int) -> nn.Module:
    last = Function(lambda both: both[0][:, -1])
    return nn.Sequential(
        kind(width, width, 2, batch_first=True), last, nn.Linear(width, sizes.CLASSES)
    )


def narrow_mlp(inputs: int) -> nn.Module:
    widths = [inputs, *[sizes.MLP_WIDTH] * (sizes.MLP_LAYERS - 1)]
    layers = (
        layer for n in widths for layer in (nn.Linear(n, sizes.MLP_WIDTH), nn.ReLU(inplace=True))
    )
    return nn.Sequential(*layers, nn.Linear(sizes.MLP_WIDTH, sizes.CLASSES))


def _network(name: str, x: Tensor) -> nn.Module:
    if name in _TORCHVISION:
        options = {"stochastic_depth_prob": 0} if name == "ConvNeXtTiny" else {}  # As in Keras.
        models = importlib.import_module("torchvision.models")
        return getattr(models, _TORCHVISION[name])(num_classes=sizes.CLASSES, **options)
    return {
        "CIFAR ResNet": dense_in_torch.cifar_resnet,
        "CIFAR ResNet, bfloat16": dense_in_torch.cifar_resnet,
        "VGG": lambda: dense_in_torch.vgg(x.shape[-1]),
        "diffusion U-Net": lambda: dense_in_torch.DiffusionUNet(x.shape[-1]),
        "3-D U-Net": lambda: nn.Sequential(UNet(), nn.Conv3d(sizes.UNET_WIDTHS[0], 3, 1)),
        "PoolFormer": pool_former,
        "SSIM": lambda: Ssim(x),
        "graph network": lambda: GraphNetwork(x),
        "graph attention": lambda: GraphAttention(x),
        "feature pyramid": FeaturePyramid,
        "MNIST": mnist,
        "transformer": lambda: transformer(x.shape[-1]),
        "ViT": lambda: transformers_in_torch.Vit(x.shape[-1]),
        "ViT, bfloat16": lambda: transformers_in_torch.Vit(x.shape[-1]),
        "LSTM": lambda: recurrent(nn.LSTM, x.shape[-1]),
        "GRU": lambda: recurrent(nn.GRU, x.shape[-1]),
        "narrow MLP": lambda: narrow_mlp(x.shape[-1]),
        "BERT": lambda: transformers_in_torch.Bert(x.shape[-1]),
        "Llama": transformers_in_torch.llama,
    }[name]()


def calls(name: str, training: bool, device: str) -> list[Callable[[], Any]]:
    """The call to time, for each memory format, and for training under `torch.compile` too."""

    def in_format(memory_format: torch.memory_format, compiles: bool = False) -> Callable[[], Any]:
        x = torch.rand(sizes.MODELS[name], device=device)
        if name in ("BERT", "Llama"):
            x = torch.from_numpy(token_ids(x.shape, sizes.WORDS)).to(device)
        x = x.movedim(-1, 1).clone(memory_format=memory_format) if x.ndim > 3 else x
        network = _network(name, x).to(device).train(training)
        if x.ndim > 3:
            network.to(memory_format=memory_format)  # type: ignore[call-overload, unused-ignore]
        optimizer = torch.optim.SGD(network.parameters(), 1e-3 * sizes.RATE)

        @torch.autocast(device, torch.bfloat16, enabled="bfloat16" in name)
        def forward() -> Tensor:
            return network(x)

        def loss() -> Tensor:
            y = forward()
            if name in sizes.TRANSFORMERS:
                return F.cross_entropy(y, torch.arange(len(y), device=device) % y.shape[1])
            return -(y if name == "SSIM" else y.log_softmax(1)[:, 0]).mean()

        run: Any = loss if training else forward
        run = torch.compile(run, dynamic=False) if compiles else run

        def step() -> None:
            optimizer.zero_grad()
            run().backward()
            optimizer.step()

        return step if training else torch.inference_mode()(run)

    last = {4: [torch.channels_last], 5: [torch.channels_last_3d]}.get(len(sizes.MODELS[name]), [])
    formats = [torch.contiguous_format, *(last if name not in sizes.TRANSFORMERS else ())]
    torch.compiler.reset()
    # Compiling takes minutes for each, and `torch.compile` picks its own layouts inside.
    compiled = [in_format(formats[-1], True)] if training else []
    return [*map(in_format, formats), *compiled]
