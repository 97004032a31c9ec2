"""The depth guard, which accepts a label only if a classifier that sees nothing but depth finds it likely enough."""

from edge_rgbd.rejection.check import Change, Guard


class DepthGuard(Guard):
    """Allows labels by the depth head's probabilities, which no change to the colour image can alter."""

    name = "guard"
    reason = "shape disagrees"
    output = "depth_probs"
    allowed_output = "allowed"
    certified_output = "certified"
    needs_depth = True
    priority = 10
    # Only the guards resist attacks, so they get most of the false-reject budget. A larger share gives a higher
    # threshold, which allows fewer labels.
    budget_shares = (0.8, 1.0, 0.6, 0.4)

    def covers(self, change: Change) -> bool:
        """Return True for every change that leaves depth as it is."""
        return not change.depth


DEPTH_GUARD = DepthGuard()
