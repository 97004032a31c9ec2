"""Group similar tracks, so that the user can label them together."""

from collections.abc import Mapping

import numpy as np

# Two tracks are similar if the cosine between their mean features is above this.
_MIN_COSINE = 0.8


def group_similar_tracks(features: Mapping[int, np.ndarray], proposals: Mapping[int, str]) -> dict[int, int]:
    """Map each track that looks like some other to the number of its group's first track.

    A track joins the group whose first track it resembles most, unless a model proposes different labels for the two.
    Without features, the tracks that have the same proposal form a group.
    """
    leaders: dict[int, int] = {}
    if features:
        numbers = sorted(features)
        unit_vectors = np.array([features[number] for number in numbers])
        unit_vectors /= np.maximum(np.linalg.norm(unit_vectors, axis=1, keepdims=True), 1e-9)
        leader_rows: list[int] = []
        for row, cosines in enumerate(unit_vectors @ unit_vectors.T):
            proposal = proposals.get(numbers[row])
            matches = [
                x
                for x in leader_rows
                if cosines[x] > _MIN_COSINE and (not proposal or proposals.get(numbers[x], proposal) == proposal)
            ]
            leader_rows += [] if matches else [row]
            leaders[numbers[row]] = numbers[max(matches, key=cosines.__getitem__, default=row)]
    else:
        first = {label: number for number, label in sorted(proposals.items(), reverse=True)}
        leaders = {number: first[label] for number, label in proposals.items()}
    shared_leaders = {leader for number, leader in leaders.items() if number != leader}
    return {number: leader for number, leader in leaders.items() if leader in shared_leaders}
