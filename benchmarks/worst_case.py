"""Run `evaluate`'s attacks under chosen threats on the PyTorch networks of several runs, without its self-checks.

python benchmarks/worst_case.py runs/hands-paper --threats color:8
"""

import argparse
import tempfile
from pathlib import Path

from edge_rgbd.console import show_messages
from edge_rgbd.evaluation.attack_runner import AttackRunner
from edge_rgbd.evaluation.baselines import fit_baselines
from edge_rgbd.evaluation.findings import compute_clean_rates, compute_defence_rates
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.runs.run import open_run
from edge_rgbd.torch_support.devices import choose_device


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument(
        "--threats", nargs="+", required=True, metavar="INPUTS:BUDGET", help="color, normals or both, and grey levels"
    )
    parser.add_argument("--crops", type=int, default=48, help="number of test crops to attack")
    parser.add_argument("--steps", type=int, default=20, help="optimisation steps per attack")
    arguments = parser.parse_args()

    for folder in arguments.runs:
        run = open_run(folder, device=choose_device())
        dataset, record = run.read_dataset(), run.record
        calibration, test = (run.load_crops(dataset, split) for split in ("calibration", "test"))
        infer = run.network.copy_for_inference().run
        tested, _ = fit_baselines(infer, record, calibration, sees_depth=True)
        clean = compute_clean_rates(tested, infer(test.rgb, test.normals), test.labels)
        accuracy, safe = clean.correct["undefended"].value, clean.color_safe.value
        print(f"{folder}, clean: accuracy {accuracy:.1%}, colour-safe {safe:.1%}")
        for inputs, budget in (text.split(":") for text in arguments.threats):
            threat = Threat(budget=float(budget), inputs=inputs)
            with tempfile.TemporaryDirectory() as work:
                runner = AttackRunner(
                    run.network, [tested], steps=arguments.steps, seed=0, cache_directory=Path(work), key=""
                )
                (result,) = runner.attack([threat], run.load_crops(dataset, "test", max_count=arguments.crops))
            for key, title in (("won", "worst case"), ("won_by_paper", "the paper's attack")):
                if key in result:
                    shares = {
                        name: f"{share.value:.0%}" for name, share in compute_defence_rates(result[key][0]).items()
                    }
                    print(f"{folder}, {threat}, {title}: wrong and accepted {shares}", flush=True)


if __name__ == "__main__":
    show_messages()
    main()
