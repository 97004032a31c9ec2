"""Reproduce Table 1 and Fig. 6 to 15 of Zheng et al. on any dataset.

    python benchmarks/paper.py DATA --out results/paper                      # the paper's sizes: needs a GPU
    python benchmarks/paper.py WASHINGTON --out results/paper --trials 10

docs/results.md has a command for 2 cores.

Curves use the paper's attacks and its way of counting: under attack, a rejected crop counts as correct. Each
defended curve is also shown under our strongest attacks. Examples are evaluated in float on the PyTorch network,
because the paper's budgets are fractions of a grey level. Finished networks and results in --out are reused.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from edge_rgbd.attacks.defences import ModelUnderTest
from edge_rgbd.attacks.judge import Judge
from edge_rgbd.attacks.suite import PAPER_STEPS, STRONGEST, Attacker, make_paper_attack
from edge_rgbd.attacks.surrogate import make_gradient_copy
from edge_rgbd.console import logger, show_messages
from edge_rgbd.data.washington import UnfilledTrialError
from edge_rgbd.evaluation.cka import cka
from edge_rgbd.files import to_json, write_atomically
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.runs.plan import Adversary
from edge_rgbd.runs.run import RECORD_FILE, open_run
from edge_rgbd.torch_support.devices import choose_device
from edge_rgbd.training.train import train

# L-infinity budgets in grey levels, and patch sides as shares of the crop's side.
BUDGETS = (0.1, 0.2, 0.3, 0.4, 0.5, 1, 1.5, 2, 2.5)
SIDES = (0.0625, 0.125, 0.25, 0.375, 0.5)
TITLES = {"both": "RGB-D", "color": "RGB", "normals": "depth"}
NETWORKS = {
    **{f"RCFusion, {title}": {"inputs": inputs} for inputs, title in TITLES.items()},
    **{f"RCFusion on AlexNet, {title}": {"inputs": inputs, "backbone": "alexnet"} for inputs, title in TITLES.items()},
    **{f"ResNet-18, {TITLES[inputs]}": {"inputs": inputs, "fusion": "none"} for inputs in ("color", "normals")},
    "RCFusion, trained on a mix": {"adversary": Adversary(budgets=BUDGETS, inputs="both")},
    "RCFusion, trained on 0.1": {"adversary": Adversary(budgets=(0.1,), inputs="both")},
}
MAIN, ALEXNET = "RCFusion, RGB-D", "RCFusion on AlexNet, RGB-D"
# For each panel: whether the attack is a patch, and its curves. A curve is a network's name, the attacked inputs, and
# whether to show the detector too.
PANELS = {
    "Fig. 6": (False, [(MAIN, inputs, False) for inputs in TITLES]),
    "Fig. 7": (True, [(MAIN, "color", False), ("ResNet-18, RGB", "color", False)]),
    **{f"Fig. 9, {TITLES[i]}": (False, [(f"ResNet-18, {TITLES[i]}", i, True)]) for i in ("color", "normals")},
    **{
        f"Fig. {number}, {TITLES[inputs]}": (patch, [(network, inputs, True)])
        for number, patch, network in ((10, False, MAIN), (11, False, ALEXNET), (12, True, MAIN), (13, True, ALEXNET))
        for inputs in ("both", "color")
    },
    "Fig. 14": (False, [(MAIN, "both", True), ("RCFusion, trained on a mix", "both", False)]),
    "Fig. 15": (False, [(MAIN, "both", True), ("RCFusion, trained on 0.1", "both", False)]),
}


class Bench:
    """The networks that were trained on one train/test split, and their cached results under attack."""

    def __init__(self, arguments, trial):
        self.arguments, self.folder = arguments, arguments.out / f"trial-{trial or 1}"
        self.runs = {name: self._trained(name, trial) for name in NETWORKS}
        self.path = self.folder / f"points-{arguments.crops}-{arguments.steps}.json"
        self.points = json.loads(self.path.read_text()) if self.path.exists() else {}
        dataset = self.runs[MAIN].read_dataset()
        self.test, self.attacked_crops = (
            self.runs[MAIN].load_crops(dataset, "test", max_count=n) for n in (None, arguments.crops)
        )

    def _trained(self, name, trial):
        folder, options, arguments = (
            self.folder / name.replace(",", "").replace(" ", "-"),
            NETWORKS[name],
            self.arguments,
        )
        if not (folder / RECORD_FILE).exists():
            logger.info(f"== {name}")
            if "backbone" in options:
                options = options | {"weights": arguments.alexnet_weights}
            size = {"preset": arguments.preset, "epochs": arguments.epochs}
            train(arguments.data, folder, detector="centroid", trial=trial, **size, **options)
        return open_run(folder, device=choose_device())

    def accuracy(self, name):
        return float(
            np.mean(
                self.runs[name].network.copy_for_inference().run(self.test.rgb, self.test.normals)["logits"].argmax(1)
                == self.test.labels
            )
        )

    def point(self, name, threat, defended):
        """Return one network's accuracies under one threat, from the cache if they are there."""
        key = f"{name}; {threat}; {'defended' if defended else 'undefended'}"
        if key not in self.points:
            logger.info(key)
            self.points[key] = self._measure(self.runs[name].network, threat, defended)
            write_atomically(self.path, to_json(self.points))
        return self.points[key]

    def _measure(self, network, threat, defended):
        tested = ModelUnderTest(
            network.copy_for_inference().run, network.thresholds, network.thresholds["score"], np.inf
        )
        judge = Judge([tested], self.attacked_crops, threat, class_count=len(network.classes))
        attacker = Attacker(make_gradient_copy(network, exact=threat.budget < 1), judge)
        if threat.budget:
            attacker.run([make_paper_attack(threat, adaptive=defended)], steps=self.arguments.steps)
        if not defended:
            return {"undefended": 1 - judge.succeeded[0, 0].mean().item()}
        rejected = judge.answers[1] < 0
        # Without an attack, a rejection is an error.
        found = {
            "defended": (~judge.succeeded[0, 1] & (~rejected | bool(threat.budget))).mean().item(),
            "rejected": rejected.mean().item(),
        }
        if threat.budget:
            attacker.run(
                [a for a in STRONGEST if a.defences[-1] in ("undefended", "detector")], steps=self.arguments.steps // 5
            )
        return found | {"defended, worst case": min(found["defended"], 1 - judge.succeeded[0, 1].mean().item())}


def curves(benches, patch, lines, arguments):
    """Return a panel's x values, and each curve's y values by name, averaged over the train/test splits."""
    levels, found = [0, *(arguments.sides if patch else arguments.budgets)], defaultdict(list)
    for name, inputs, with_detector in lines:
        for level in levels:
            size = {"budget": 20, "patch_side": level} if patch and level else {"budget": level}
            threat = Threat(inputs=inputs, in_float=True, **size)
            for defended in (False, True) if with_detector else (False,):
                points = [bench.point(name, threat, defended) for bench in benches]
                for kind in points[0]:
                    found[f"{name}; on {TITLES[inputs]}: {kind}"].append(np.mean([p[kind] for p in points]))
    return levels, found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--trials", type=int, help="average over this many of the Washington set's official splits")
    parser.add_argument("--crops", type=int, default=1000, help="number of test crops to attack")
    parser.add_argument("--steps", type=int, default=PAPER_STEPS, help="optimisation steps per attack")
    parser.add_argument("--budgets", type=float, nargs="+", default=BUDGETS, help="L-infinity budgets, in grey levels")
    parser.add_argument(
        "--sides", type=float, nargs="+", default=SIDES, help="patch sides, as shares of the crop's side"
    )
    parser.add_argument("--alexnet-weights", default="imagenet", help="imagenet, none or a safetensors file")
    arguments = parser.parse_args()

    benches = []
    for trial in range(1, arguments.trials + 1) if arguments.trials else [None]:
        try:
            benches.append(Bench(arguments, trial))
        except UnfilledTrialError as error:
            logger.info(f"Skipped: {error}")
    text = [f"Table 1: accuracy over {len(benches)} split(s). AlexNet's initial weights: {arguments.alexnet_weights}."]
    text += [f"  {name:36} {np.mean([bench.accuracy(name) for bench in benches]):.1%}" for name in NETWORKS]
    maps = cka(benches[0].runs[MAIN].directory, arguments.out, overwrite=True).maps
    text += ["Fig. 8: mean CKA between layers", *(f"  {m.stream}, {m.kernel}: {m.mean:.2f}" for m in maps)]

    figure = Figure(figsize=(20, 17), layout="constrained")
    for number, (title, (patch, lines)) in enumerate(PANELS.items(), 1):
        axes, (levels, found) = figure.add_subplot(4, 4, number), curves(benches, patch, lines, arguments)
        text.append(f"{title}: at {', '.join(f'{level:g}' for level in levels)}")
        for name, values in found.items():
            axes.plot(levels, values, "o:" if name.endswith("rejected") else "o-", label=name)
            text.append(f"  {name:64} {' '.join(f'{value:4.0%}' for value in values)}")
        axes.set(
            title=title, xlabel="patch side" if patch else "budget, grey levels", ylabel="accuracy", ylim=(-0.03, 1.03)
        )
        axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.17))
    figure.savefig(arguments.out / "figures.png", dpi=80)
    write_atomically(arguments.out / "figures.txt", "\n".join([*text, ""]).encode())
    print(*text, sep="\n")


if __name__ == "__main__":
    show_messages()
    main()
