"""The models, from their libraries, or else written from their papers as a flax user would."""

import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bench.inputs import noise, token_ids
from bench.models import dense_in_jax, products_in_jax, sizes, transformers_in_jax


class Model(NamedTuple):
    """Both functions take `args`, whose first is the weights. `loss` also gives the new state."""

    loss: Callable[..., Any] | None
    predict: Callable[..., Any]
    args: tuple[Any, ...]


def _cross_entropy(logits: jax.Array) -> jax.Array:
    labels = jnp.arange(len(logits)).reshape(-1, *[1] * (logits.ndim - 2)) % logits.shape[-1]
    labels = jnp.broadcast_to(labels, logits.shape[:-1])
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1).mean()


class UNet(nn.Module):
    """Çiçek et al., 2016."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        def block(x: jax.Array, width: int) -> jax.Array:
            for _ in range(2):
                x = nn.relu(nn.BatchNorm(not train)(nn.Conv(width, (3, 3, 3), use_bias=False)(x)))
            return x

        skips = []
        for width in sizes.UNET_WIDTHS[:-1]:
            skips.append(block(x, width))
            x = nn.max_pool(skips[-1], (2, 2, 2), (2, 2, 2))
        x = block(x, sizes.UNET_WIDTHS[-1])
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2, 2), (2, 2, 2))(x)
            x = block(jnp.concatenate([skip, x], -1), skip.shape[-1])
        return nn.Conv(3, (1, 1, 1))(x)


class PoolFormer(nn.Module):
    """Yu et al., 2022."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for stage, (width, depth) in enumerate(sizes.POOLFORMER_STAGES):
            window, stride = (3, 2) if stage else (7, 4)
            x = nn.Conv(width, (window, window), stride, (window - stride + 1) // 2)(x)
            for _ in range(depth):
                h = nn.GroupNorm(1)(x)
                x += nn.avg_pool(h, (3, 3), padding="SAME", count_include_pad=False) - h
                x += nn.Conv(width, (1, 1))(nn.gelu(nn.Conv(4 * width, (1, 1))(nn.GroupNorm(1)(x))))
        return nn.Dense(sizes.CLASSES)(nn.GroupNorm(1)(x).mean((1, 2)))


class GraphNetwork(nn.Module):
    """Encode, process, decode: Battaglia et al., 2018."""

    @nn.compact
    def __call__(
        self, x: jax.Array, senders: jax.Array, receivers: jax.Array, train: bool
    ) -> jax.Array:
        def mlp(h: jax.Array) -> jax.Array:
            return nn.LayerNorm()(nn.Dense(x.shape[-1])(nn.relu(nn.Dense(x.shape[-1])(h))))

        nodes = mlp(x)
        for _ in range(sizes.MESSAGE_STEPS):
            messages = mlp(jnp.concatenate([nodes[senders], nodes[receivers]], -1))
            nodes += mlp(
                jnp.concatenate([nodes, jax.ops.segment_sum(messages, receivers, len(x))], -1)
            )
        return nn.Dense(sizes.CLASSES)(nodes)


class GraphAttention(nn.Module):
    """Veličković et al., 2018."""

    @nn.compact
    def __call__(
        self, x: jax.Array, senders: jax.Array, receivers: jax.Array, train: bool
    ) -> jax.Array:
        count, width = x.shape
        for _ in range(sizes.MESSAGE_STEPS):
            h = nn.Dense(width)(x)
            sent, received = (nn.Dense(sizes.HEADS)(h) for _ in range(2))
            scores = jnp.exp(nn.leaky_relu(sent[senders] + received[receivers], 0.2))
            shares = scores / jax.ops.segment_sum(scores, receivers, count)[receivers]
            messages = h.reshape(count, sizes.HEADS, -1)[senders] * shares[..., None]
            x = nn.elu(jax.ops.segment_sum(messages, receivers, count).reshape(count, width))
        return nn.Dense(sizes.CLASSES)(x)


class FeaturePyramid(nn.Module):
    """A decoder for segmentation (Kirillov et al., 2019), on a small encoder."""

    @nn.compact
    def __call__(self, image: jax.Array, train: bool) -> jax.Array:
        def resized(x: jax.Array, like: jax.Array, method: str) -> jax.Array:
            return jax.image.resize(x, (*like.shape[:3], x.shape[3]), method)

        maps = [image]
        for width in sizes.PYRAMID_WIDTHS:
            maps.append(nn.relu(nn.Conv(width, (3, 3), 2, 1)(maps[-1])))
        levels: list[jax.Array] = []
        for x in maps[:1:-1]:
            x = nn.Conv(sizes.PYRAMID_WIDTH, (1, 1))(x)
            levels.append(x + resized(levels[-1], x, "nearest") if levels else x)
        heads = (nn.relu(nn.Conv(sizes.PYRAMID_WIDTH, (3, 3))(x)) for x in levels)
        merged = jnp.asarray(sum(resized(x, levels[-1], "bilinear") for x in heads))
        return resized(nn.Conv(sizes.PIXEL_CLASSES, (1, 1))(merged), image, "bilinear")


class Mnist(nn.Module):
    """The layers of flax's tutorial."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.BatchNorm(not train)(
            nn.Dropout(0.025, deterministic=not train)(nn.Conv(32, (3, 3))(x))
        )
        x = nn.avg_pool(nn.relu(x), (2, 2), (2, 2))
        x = nn.avg_pool(nn.relu(nn.BatchNorm(not train)(nn.Conv(64, (3, 3))(x))), (2, 2), (2, 2))
        x = nn.Dropout(0.025, deterministic=not train)(nn.Dense(256)(x.reshape(len(x), -1)))
        return nn.Dense(sizes.CLASSES)(nn.relu(x))


class Transformer(nn.Module):
    """With grouped-query attention: Ainslie et al., 2023."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        width = x.shape[-1]
        for _ in range(sizes.LAYERS):
            h = nn.RMSNorm()(x)
            heads = (sizes.HEADS, sizes.KEY_HEADS, sizes.KEY_HEADS)
            q, k, v = (nn.DenseGeneral((n, width // sizes.HEADS))(h) for n in heads)
            x += nn.Dense(width)(
                jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
            )
            x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.RMSNorm()(x))))
        return nn.Dense(sizes.CLASSES)(x)


def _from_flax(module: nn.Module, *inputs: Any) -> Model:
    state = jax.jit(module.init, static_argnames="train")(jax.random.key(0), *inputs, train=False)

    def loss(weights: Any, state: Any, key: jax.Array, *inputs: Any) -> Any:
        variables = state | {"params": weights}
        logits, state = module.apply(
            variables, *inputs, True, mutable=list(state), rngs={"dropout": key}
        )
        return _cross_entropy(logits), state

    def predict(weights: Any, state: Any, key: jax.Array, *inputs: Any) -> Any:
        return module.apply(state | {"params": weights}, *inputs, False)

    return Model(loss, predict, (state.pop("params"), state, jax.random.key(1), *inputs))


def _from_keras(name: str, x: np.ndarray) -> Model:
    os.environ["KERAS_BACKEND"] = "jax"
    keras = importlib.import_module("keras")
    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(
        weights=None, input_shape=x.shape[1:], classes=sizes.CLASSES, classifier_activation=None
    )

    def loss(weights: Any, state: Any, x: jax.Array) -> Any:
        logits, state = model.stateless_call(weights, state, x, training=True)
        return _cross_entropy(logits), state

    variables = model.trainable_variables, model.non_trainable_variables
    values = ([variable.value for variable in kind] for kind in variables)
    return Model(loss, lambda *args: model.stateless_call(*args)[0], (*values, 127.5 + 50 * x))


def _image_loss(x: np.ndarray) -> Model:
    """The weights are an image that is fitted to another."""
    ssim = importlib.import_module("dm_pix").ssim
    target = np.clip(0.5 + x / 6, 0, 1)
    image = np.clip(target + noise(x.shape, seed=1) / 6, 0, 1)
    return Model(lambda *images: ((1 - ssim(*images)).sum(), ()), ssim, (image, target))


def build(name: str) -> Model:
    x = noise(sizes.MODELS[name])
    if name == "SSIM":
        return _image_loss(x)
    if name in ("BERT", "Llama"):
        network = transformers_in_jax.Bert if name == "BERT" else transformers_in_jax.Llama
        return _from_flax(network(), token_ids(x.shape, sizes.WORDS))
    if name == "GPT-2 decoding":
        return Model(
            None, products_in_jax.generate, (products_in_jax.decoder_weights(), np.arange(len(x)))
        )
    graphs = {"graph network": GraphNetwork, "graph attention": GraphAttention}
    if name in graphs:
        ends = np.random.default_rng(0).integers(0, len(x), (2, sizes.EDGES[name]))
        return _from_flax(graphs[name](), x, *ends)
    ours: dict[str, Callable[[], nn.Module]] = {
        "CIFAR ResNet": dense_in_jax.CifarResNet,
        "CIFAR ResNet, bfloat16": lambda: dense_in_jax.CifarResNet(jnp.bfloat16),
        "VGG": dense_in_jax.Vgg,
        "diffusion U-Net": dense_in_jax.DiffusionUNet,
        "3-D U-Net": UNet,
        "feature pyramid": FeaturePyramid,
        "PoolFormer": PoolFormer,
        "MNIST": Mnist,
        "transformer": Transformer,
        "ViT": transformers_in_jax.Vit,
        "ViT, bfloat16": lambda: transformers_in_jax.Vit(jnp.bfloat16),
        "LSTM": lambda: products_in_jax.Recurrent(nn.OptimizedLSTMCell),
        "GRU": lambda: products_in_jax.Recurrent(nn.GRUCell),
        "narrow MLP": products_in_jax.NarrowMlp,
    }
    return _from_flax(ours[name](), x) if name in ours else _from_keras(name, x)
