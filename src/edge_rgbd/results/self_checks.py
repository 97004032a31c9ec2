"""The results of the self-checks of `evaluate`, which test whether its attacks worked."""

from dataclasses import dataclass

# The names of the checks, as saved in `evaluation.json`.
ZERO_BUDGET = "A budget of zero equals clean"
UNLIMITED_BUDGET = "An unlimited budget on all inputs always wins"
LARGER_BUDGET = "A larger budget never does less"
MORE_STEPS = "Twice the steps change little"
GRADIENT_FREE = "Attacking without gradients adds little"
COLOR_SAFE = "No colour attack beats a colour-safe crop"
PATCH_SAFE = "No covered patch or sticker beats a patch-safe crop"
# These two test a proof. The others test the attacks.
PROOF_CHECKS = (COLOR_SAFE, PATCH_SAFE)

_RAISE_STEPS = "Run again with `--steps {steps}`."
_REPORT_BUG = "More steps will not help. Try another `--backend`, and report a bug if it fails there too."
# For each check, what was measured and what to do if it fails.
_FAILURES = {
    ZERO_BUDGET: ("With a budget of zero, the result differed from the clean one on {count} {crops}", _REPORT_BUG),
    UNLIMITED_BUDGET: ("With an unlimited budget on all inputs, the attacks failed on {count} {crops}", _RAISE_STEPS),
    LARGER_BUDGET: ("A smaller budget or patch broke {count} more {crops} than the next larger one", _RAISE_STEPS),
    MORE_STEPS: ("Doubling the attack steps broke {count} more {crops}", _RAISE_STEPS),
    GRADIENT_FREE: (
        "An attack without gradients broke {count} {crops} that the gradient attacks missed",
        _RAISE_STEPS,
    ),
    COLOR_SAFE: ("A colour attack broke {count} {crops} that the depth guard should provably protect", _REPORT_BUG),
    PATCH_SAFE: ("A patch or a sticker broke {count} {crops} that the guards should provably protect", _REPORT_BUG),
}


@dataclass(frozen=True)
class SelfCheck:
    """The result of one sanity check.

    Attributes:
        name: The statement that is checked.
        crops: The number of crops that violate it, under the worst threat and defence.
        limit: The maximum number of crops that may violate it.
        passed: Whether `crops` is within the limit.
        tested: False if there was nothing to check it on.
    """

    name: str
    crops: int
    limit: int
    passed: bool
    tested: bool

    def format_failure(self, steps: int) -> str:
        """Return the measurement, its limit and the remedy, for attacks that took `steps` steps."""
        measurement, remedy = _FAILURES[self.name]
        message = f"{measurement}, and the limit is {self.limit}. {remedy}"
        return message.format(count=self.crops, crops="crop" if self.crops == 1 else "crops", steps=2 * steps)
