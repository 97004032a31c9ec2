"""Measure leave-one-instance-out accuracy over the Washington set's ten official trials.

python benchmarks/washington.py ../shared/data/washington
"""

import argparse
import tempfile

import numpy as np

from edge_rgbd.console import show_messages
from edge_rgbd.data.dataset import read_dataset
from edge_rgbd.data.washington import UnfilledTrialError
from edge_rgbd.training.train import train


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--preset", default="accurate")
    parser.add_argument("--epochs", type=int)
    arguments = parser.parse_args()

    results, by_split = [], {}
    for trial in range(1, 11):
        try:
            dataset = read_dataset(arguments.data, trial=trial, every_class=True)
        except UnfilledTrialError as error:
            print(f"Skipped: {error}")
            continue
        # In a subset of the dataset, several trials can have the same splits, and so the same result.
        split = frozenset((sample.color, sample.split) for sample in dataset.samples)
        if split not in by_split:
            with tempfile.TemporaryDirectory() as folder:
                options = {"preset": arguments.preset, "epochs": arguments.epochs, "trial": trial}
                by_split[split] = train(arguments.data, folder, **options)
        summary = by_split[split]
        results.append(summary.shares)
        print(
            f"Trial {trial}, {summary.crops} crops:",
            {name: f"{x:.1%}" for name, x in summary.shares.items()},
            flush=True,
        )
    for name in results[0] if results else ():
        values = [shares[name] for shares in results]
        print(f"{name}: mean {np.mean(values):.1%}, deviation {np.std(values):.1%}, over {len(values)} trials")


if __name__ == "__main__":
    show_messages()
    main()
