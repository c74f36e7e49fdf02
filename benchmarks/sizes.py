"""What the Keras models and their PyTorch twins share."""

WORDS, TOKENS, WIDTH, HEADS, LAYERS = 8000, 64, 256, 4, 4
RESNET_STAGES = [(16, 1)] * 3 + [(32, 2), (32, 1), (32, 1), (64, 2), (64, 1), (64, 1)]
"""Each block's filters and stride."""
STACK_DEPTH, STACK_WIDTH = 8, 2048
DENSE_FEATURES = 13
TABLE_ROWS = [round(100 * 2000 ** (place / 25)) for place in range(26)]
