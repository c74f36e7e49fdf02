"""A click model with 26 tables: streamed from Parquet through Ray Data, trained, saved, and served."""

import argparse
import os
import tempfile

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
from ray import serve

from autodist_ray import Predictor, TFTrainer
from autodist_ray.layers import ShardedEmbedding
from autodist_ray.strategy import Auto

TABLES = [f"category_{number}" for number in range(26)]


def table_rows(largest):
    return dict(zip(TABLES, np.geomspace(100, largest, len(TABLES)).astype(int).tolist()))


def write_clicks(folder, largest, files, seed):
    """Made-up impressions. A few ids are common, and each id makes a click more or less likely."""
    random, count = np.random.RandomState(seed), 10_000
    os.makedirs(folder)
    for number in range(files):
        columns = {name: random.zipf(1.5, count) % rows for name, rows in table_rows(largest).items()}
        odds = sum(np.sin(ids * (place + 1.0)) for place, ids in enumerate(columns.values()))
        clicked = random.rand(count) < 1 / (1 + np.exp(-odds + np.median(odds)))
        pq.write_table(pa.table({**columns, "clicked": np.float32(clicked)}), f"{folder}/{number}.parquet")
    return ray.data.read_parquet(folder)


def model_creator(config):
    ids = {name: keras.Input((), dtype="int64", name=name) for name in TABLES}
    rows = [
        ShardedEmbedding(length, 16, sparse_updates=True, name=f"{name}_table")(ids[name])
        for name, length in table_rows(config["largest"]).items()
    ]
    hidden = keras.layers.Dense(64, "relu")(keras.layers.Concatenate()(rows))
    model = keras.Model(ids, keras.layers.Dense(1, "sigmoid")(hidden))
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    return model


def data_creator(context):
    return tuple(context.datasets[name].to_tf(TABLES, "clicked", batch_size=256) for name in ("train", "validation"))


@serve.deployment
class Ranker:
    def __init__(self, predictor):
        self.predictor = predictor

    def __call__(self, impressions):
        return self.predictor(impressions)["predictions"][:, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest", type=int, default=2_000_000, help="the rows of the largest table")
    parser.add_argument("--files", type=int, default=10, help="of 10,000 impressions each")
    parser.add_argument("--folder", help="one that all nodes share, for the data and the checkpoints")
    parser.add_argument("--address", default=os.environ.get("RAY_ADDRESS"), help="of the Ray cluster")
    args = parser.parse_args()
    ray.init(args.address) if args.address else ray.init(num_cpus=4, include_dashboard=False)
    scaling = {"num_hosts": 2} if args.address else {"replicas_per_host": 2}
    with tempfile.TemporaryDirectory(dir=args.folder and os.path.abspath(args.folder)) as folder:
        datasets = {
            "train": write_clicks(f"{folder}/train", args.largest, args.files, seed=0),
            "validation": write_clicks(f"{folder}/validation", args.largest, 1, seed=1),
        }
        config = {"largest": args.largest}
        with TFTrainer(
            Auto(), None, model_creator, data_creator, config=config, datasets=datasets, scaling_config=scaling, seed=0
        ) as trainer:
            print(f"validated AUC {trainer.fit(storage_path=folder).metrics['val_auc']:.3f}")
            # Given a URI, each host writes its own rows.
            saved = trainer.save(f"file://{folder}/checkpoints")

        impressions = pq.read_table(f"{folder}/validation").to_pandas()
        serve.start(proxy_location="Disabled")
        try:
            ranker = serve.run(Ranker.bind(Predictor(saved, model_creator, config)))
            chances = ranker.remote({name: impressions[name].to_numpy() for name in TABLES}).result()
        finally:
            serve.shutdown()
    print(f"served AUC {keras.metrics.AUC()(impressions['clicked'].to_numpy(), chances):.3f}")


if __name__ == "__main__":
    main()
