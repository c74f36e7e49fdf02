"""Test accuracy on the real Fashion-MNIST, through the examples, on two hosts."""

import os
import sys
from pathlib import Path

from autodist_ray.strategy import AllReduce, PSLoadBalancing

_DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
EPOCHS = 12


def accuracy(testbed):
    # The hosts do not have this folder on their path, so its modules must be shipped.
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import fashion_data
    import fashion_mnist
    import train_score_serve

    folder = os.environ.get("FASHION_MNIST_DIR", _DEBIAN_FOLDER)
    if not os.path.isdir(folder):
        sys.exit(
            "Install Debian's dataset-fashion-mnist, or set FASHION_MNIST_DIR to a folder with the four IDX files."
        )
    data, scaling = fashion_data.load(folder), {"num_hosts": 2, "use_gpu": False}
    builders = {
        "synchronous": AllReduce(),
        "HorovodCompressor": AllReduce(compressor="HorovodCompressor"),
        "HorovodCompressorEF": AllReduce(compressor="HorovodCompressorEF"),
        "PowerSGDCompressor": AllReduce(compressor="PowerSGDCompressor"),
        "staleness=2": PSLoadBalancing(staleness=2),
        "sync=False": PSLoadBalancing(sync=False),
    }
    for name, builder in builders.items():
        yield {"run": name, "test accuracy": f"{fashion_mnist.train(builder, data, EPOCHS, scaling):.4f}"}
    yield {
        "run": "compiled fit",
        "test accuracy": f"{train_score_serve.train(data, EPOCHS, scaling).metrics['val_accuracy']:.4f}",
    }
