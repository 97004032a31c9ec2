"""Compare our attacks with those of the Adversarial Robustness Toolbox (ART), on the undefended network.

    python benchmarks/against_art.py runs/hands --budgets 1 2 4

Strength is the accuracy under attack, at an equal budget and number of steps. Steps that a fooled crop no longer needs
are not given to other crops. For budgets of one grey level or more, our examples are rounded to 8 bits. ART's are not,
which can only help it.

Speed is in crop steps per second, with every crop taking every step. ART runs as its manual shows, in fp32 on the
network as loaded, at the best of three batch sizes. Both speeds exclude the first call, because `evaluate` prepares the
network once for hundreds of attacks. Our first call, with that preparation, is shown too.
"""

import argparse
import time
from functools import cache, partial

import numpy as np
import torch
from art.attacks.evasion import AutoProjectedGradientDescent, ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier

from edge_rgbd.attacks import losses
from edge_rgbd.attacks.defences import ModelUnderTest
from edge_rgbd.attacks.judge import Judge
from edge_rgbd.attacks.quick import run_short_attack
from edge_rgbd.attacks.suite import MARGIN, Attacker
from edge_rgbd.attacks.surrogate import make_gradient_copy
from edge_rgbd.console import show_messages
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.runs.run import open_run
from edge_rgbd.torch_support.devices import choose_device


class OneInput(torch.nn.Module):
    """Takes both images as one flat vector, because ART supports only one input. A mask limits what ART may change."""

    def __init__(self, network, shapes):
        super().__init__()
        self.network, self.shapes = network, shapes

    def forward(self, joined):
        parts = joined.split([int(np.prod(shape)) for shape in self.shapes], dim=1)
        return self.network(
            *(x.unflatten(1, s).permute(0, 3, 1, 2) for x, s in zip(parts, self.shapes, strict=True))
        ).logits


def with_art(network, crops, threat, kind, steps, batch_size=32):
    """Return the accuracy under ART's PGD or APGD attack."""
    images = [x.reshape(len(x), -1) / np.float32(255) for x in (crops.rgb, crops.normals)]
    joined = np.concatenate(images, axis=1)
    mask = np.concatenate([np.full(x.shape[1], i in threat.attacked_inputs, np.float32) for i, x in enumerate(images)])
    classifier = PyTorchClassifier(
        OneInput(network, [crops.rgb.shape[1:], crops.normals.shape[1:]]),
        torch.nn.CrossEntropyLoss(),
        joined.shape[1:],
        len(network.classes),
        clip_values=(0, 1),
        device_type="gpu" if network.centroids.is_cuda else "cpu",
    )
    eps, options = threat.budget / 255, {"max_iter": steps, "batch_size": batch_size, "verbose": False}
    np.random.seed(0)
    if kind == "PGD":
        attack = ProjectedGradientDescent(classifier, eps=eps, eps_step=2.5 * eps / steps, **options)
    else:
        attack = AutoProjectedGradientDescent(classifier, eps=eps, eps_step=2 * eps, nb_random_init=1, **options)
    # APGD's random start ignores the mask.
    found = np.where(mask, attack.generate(joined, crops.labels, mask=mask), joined)
    return np.mean(
        (classifier.predict(found).argmax(1) == crops.labels) & (classifier.predict(joined).argmax(1) == crops.labels)
    )


def with_ours(network, crops, threat, steps):
    """Return the accuracy under our margin attack."""
    judge = Judge(
        [ModelUnderTest(network.copy_for_inference().run, network.thresholds, np.inf, np.inf)],
        crops,
        threat,
        class_count=len(network.classes),
    )
    Attacker(make_gradient_copy(network, exact=threat.in_float), judge).run([MARGIN], steps=steps)
    return 1 - judge.succeeded[0, 0].mean()


def every_step(prepared, crops, threat, steps):
    """Run our attack without early stopping, for timing. `prepared` returns the network that gives the gradients."""
    network = prepared()
    *images, labels = (
        torch.tensor(x, device=network.centroids.device) for x in (crops.rgb, crops.normals, crops.labels)
    )
    points, _ = run_short_attack(
        network, images, labels, threat, losses.margin, steps=steps, generator=torch.Generator()
    )
    points.cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument(
        "--budgets", type=float, nargs="*", default=[1, 2, 4], help="L-infinity budgets, in grey levels"
    )
    parser.add_argument("--crops", type=int, default=96, help="number of test crops to attack")
    parser.add_argument("--steps", type=int, default=20, help="optimisation steps per attack")
    parser.add_argument("--no-speed", action="store_true", help="skip the speed comparison")
    arguments = parser.parse_args()
    run, steps = open_run(arguments.run, device=choose_device()), arguments.steps
    network, crops = run.network, run.load_crops(run.read_dataset(), "test", max_count=arguments.crops)

    print("| Accuracy left | ART PGD | ART APGD | Ours |\n|---|---|---|---|")
    for threat in (
        Threat(budget=b, inputs=inputs, in_float=b < 1) for inputs in ("color", "both") for b in arguments.budgets
    ):
        accuracies = [with_art(network, crops, threat, kind, steps) for kind in ("PGD", "APGD")]
        print(
            f"| {threat} |",
            " | ".join(f"{x:.1%}" for x in [*accuracies, with_ours(network, crops, threat, steps)]),
            "|",
            flush=True,
        )

    sizes = (64, 128, 256) if network.centroids.is_cuda else (16, 32, 64)
    timed = run.load_crops(run.read_dataset(), "test", max_count=sizes[-1])

    def rate(call, model, *more):
        started = time.perf_counter()
        call(model, timed, *more)
        return len(timed) * steps / (time.perf_counter() - started)

    for threat in () if arguments.no_speed else (Threat(budget=2), Threat(budget=2, inputs="both")):
        theirs = max(rate(with_art, network, threat, "PGD", steps, size) for size in sizes for _ in range(2))
        prepared = cache(partial(make_gradient_copy, network))
        first, *later = (rate(every_step, prepared, threat, steps) for _ in range(4))
        print(
            f"{threat}: ART {theirs:.0f} crop steps/s, ours {max(later):.0f}, {max(later) / theirs:.1f}x; "
            f"our first call {first / theirs:.1f}x",
            flush=True,
        )


if __name__ == "__main__":
    show_messages()
    main()
