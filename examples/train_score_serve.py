"""Fashion-MNIST all the way: fit a compiled model, score a Ray dataset in batches, and serve it over HTTP."""

import argparse
import json
import os
import urllib.request

import fashion_data
import keras
import numpy as np
import ray
import tensorflow as tf
from ray import serve

from autodist_ray import Predictor, TFTrainer
from autodist_ray.strategy import AllReduce


def model_creator():
    model = fashion_data.mlp()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    return model


def data_creator(config):
    training, test = (tf.data.Dataset.from_tensor_slices(config[name]) for name in ("train", "test"))
    return training.shuffle(10_000).batch(64), test.batch(500)


def train(data, epochs, scaling_config):
    config = {"train": data[0], "test": data[1]}
    slow_down = keras.callbacks.LearningRateScheduler(lambda epoch: 1e-3 * (1 - epoch / epochs))
    with TFTrainer(
        AllReduce(), None, model_creator, data_creator, config=config, scaling_config=scaling_config, seed=0
    ) as trainer:
        return trainer.fit(epochs, callbacks=[slow_down])


class Scorer:
    def __init__(self, predictor):
        self.predictor = predictor

    def __call__(self, batch):
        return {"is_right": self.predictor(batch)["predictions"].argmax(axis=1) == batch["label"]}


@serve.deployment
class Classifier:
    def __init__(self, predictor):
        self.predictor = predictor

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0.01)
    async def logits(self, images):
        return self.predictor(np.array(images, np.uint8)).tolist()

    async def __call__(self, request):
        return await self.logits(await request.json())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", help="holds the four IDX files; default: download by Keras's loader")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--address", default=os.environ.get("RAY_ADDRESS"), help="of the Ray cluster")
    args = parser.parse_args()
    # The trainer ships sibling modules by itself; Ray Data and Serve must be told to.
    ray.cloudpickle.register_pickle_by_value(fashion_data)
    ray.init(args.address) if args.address else ray.init(num_cpus=4, include_dashboard=False)
    data = fashion_data.load(args.data_dir)
    result = train(data, args.epochs, {"num_hosts": 2} if args.address else {"replicas_per_host": 2})
    print(f"validated accuracy {result.metrics['val_accuracy']:.4f}")

    predictor, (images, labels) = Predictor(result.checkpoint, model_creator, input_columns="image"), data[1]
    rows = ray.data.from_items(
        [{"image": image, "label": label} for image, label in zip(images, labels)], override_num_blocks=4
    )
    scored = rows.map_batches(
        Scorer, fn_constructor_args=[predictor], batch_size=500, compute=ray.data.ActorPoolStrategy(size=1)
    )
    print(f"scored accuracy {np.mean([row['is_right'] for row in scored.take_all()]):.4f}")

    serve.start(proxy_location="HeadOnly", http_options={"port": args.port})
    try:
        serve.run(Classifier.bind(predictor))
        request = urllib.request.Request(f"http://127.0.0.1:{args.port}/", json.dumps(images[0].tolist()).encode())
        served = np.array(json.load(urllib.request.urlopen(request, timeout=120)))
    finally:
        serve.shutdown()
    print(
        f"served class {served.argmax()}, {np.abs(served - predictor(images[:1])[0]).max():.6f} from the local logits"
    )


if __name__ == "__main__":
    main()
