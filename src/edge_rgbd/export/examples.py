"""Make the examples for the parity gate, the check that an exported file agrees with the PyTorch network.

The examples are clean crops, and 8-bit adversarial versions of them that were made against the PyTorch network.
"""

import torch

from edge_rgbd.attacks import losses
from edge_rgbd.attacks.feasible_set import to_tensors
from edge_rgbd.attacks.judge import to_valid_examples
from edge_rgbd.attacks.quick import run_short_attack
from edge_rgbd.attacks.surrogate import make_gradient_copy
from edge_rgbd.console import progress
from edge_rgbd.data.prepared import Crops, select_evenly_spaced_rows
from edge_rgbd.models.network import Network
from edge_rgbd.rejection.threats import UNBOUNDED, Threat
from edge_rgbd.runtime.parity.examples import ExampleSet

# The attacks in each set of examples. A budget is the largest change to a pixel, in grey levels. `patch_side` is a
# share of the crop's side.
_THREATS = {
    "pgd": (Threat(budget=8), Threat(budget=4, inputs="both")),
    "patch": (Threat(budget=20, patch_side=0.5), Threat(budget=UNBOUNDED, patch_side=0.3)),
}
_LOSSES = (losses.margin, losses.centroid)


def make_examples(network: Network, clean: Crops, *, attacked: int, steps: int) -> dict[str, ExampleSet]:
    """Return the sets `clean`, `pgd` and `patch`, each with the network's outputs for its crops.

    Args:
        network: The network to attack, which also gives the reference outputs.
        clean: The unmodified crops.
        attacked: The number of crops in each attacked set. They are divided evenly among its threats and losses.
        steps: Optimisation steps per attack.
    """
    attack_network, generator = make_gradient_copy(network), torch.Generator().manual_seed(0)
    attacked_crops = clean[select_evenly_spaced_rows(len(clean), attacked)]
    sets, device = {"clean": clean}, network.centroids.device
    for name, threats in _THREATS.items():
        pairs = [(threat, loss) for threat in threats for loss in _LOSSES]
        parts = []
        for index, (threat, loss) in progress(enumerate(pairs), f"Attacking ({name})", total=len(pairs)):
            if len(crops := attacked_crops[index :: len(pairs)]):
                images, labels = to_tensors(crops, device), torch.tensor(crops.labels, device=device)
                proposal = run_short_attack(
                    attack_network, images, labels, threat, loss, steps=steps, generator=generator
                )
                parts.append(to_valid_examples(crops, threat, *proposal))
        sets[name] = Crops.concatenate(parts)
    # The reference outputs come from the unfolded network, so the gate also checks the folding of batch norm.
    names = network.output_names
    return {
        name: ExampleSet(c.rgb, c.normals, c.labels, c.compute_outputs(network.run, names)) for name, c in sets.items()
    }
