"""What the JAX and the PyTorch version of each model share."""

# The models of each kind, and the shape of each one's batch, with its channels last.
KINDS: dict[str, dict[str, tuple[int, ...]]] = {
    "depthwise and 3-D convolutions": {
        "MobileNetV3Small": (8, 160, 160, 3),
        "ConvNeXtTiny": (2, 96, 96, 3),
        "SSIM": (8, 256, 256, 3),
        "3-D U-Net": (1, 32, 32, 32, 1),
    },
    "dense convolutions": {
        "ResNet50": (4, 128, 128, 3),
        "DenseNet121": (4, 128, 128, 3),
        "CIFAR ResNet": (32, 32, 32, 3),
        "VGG": (8, 64, 64, 3),
        "diffusion U-Net": (8, 32, 32, 3),
        "feature pyramid": (4, 256, 256, 3),
        "MNIST": (256, 28, 28, 1),
    },
    "transformers": {
        "transformer": (8, 256, 256),
        "ViT": (8, 224, 224, 3),
        "BERT": (4, 512),
        "Llama": (2, 1024),
        "PoolFormer": (4, 128, 128, 3),
    },
    "bfloat16": {"CIFAR ResNet, bfloat16": (32, 32, 32, 3), "ViT, bfloat16": (8, 224, 224, 3)},
    "graph networks": {"graph network": (10_000, 64), "graph attention": (20_000, 128)},
    "recurrent networks": {"LSTM": (24, 100, 160), "GRU": (24, 100, 160)},
    "narrow MLP": {"narrow MLP": (30_000, 3)},
    "decoding": {"GPT-2 decoding": (8,)},
}
MODELS = {name: shape for models in KINDS.values() for name, shape in models.items()}
TRANSFORMERS = "transformer", "ViT", "ViT, bfloat16", "BERT", "Llama"

RATE = 0.1
CLASSES = 10
# Each block's width and stride.
RESNET_BLOCKS = ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1))
VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # Width and depth.
DIFFUSION_WIDTHS, GROUPS, ATTENTION_SIDE = (64, 128, 128), 32, 16
UNET_WIDTHS = (16, 32, 64)
POOLFORMER_STAGES = ((64, 2), (128, 2), (320, 6), (512, 2))  # Width and depth: S12.
EDGES, MESSAGE_STEPS = {"graph network": 80_000, "graph attention": 200_000}, 3
PYRAMID_WIDTHS, PYRAMID_WIDTH, PIXEL_CLASSES = (16, 32, 64, 128, 256), 64, 21
LAYERS, HEADS, KEY_HEADS = 4, 8, 2
MLP_LAYERS, MLP_WIDTH = 6, 96
GPT2, CACHE = (768, 12, 50_257), 256  # Width, layers and words.
WIDTH, DEPTH, GATED, PATCH, WORDS = 384, 64, 1024, 16, 8192  # Of ViT, BERT and Llama.
