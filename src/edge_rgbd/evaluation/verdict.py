"""State the conclusions of an evaluation in sentences."""

from edge_rgbd.console import format_list
from edge_rgbd.rejection.threats import Threat
from edge_rgbd.reports.overview import NO_TEST_CROPS, SYNTHETIC, select_sentences
from edge_rgbd.results.evaluation import Evaluation

# The verdict calls a model safe from colour attacks if at most this share of the crops is not colour-safe.
_MAX_UNSAFE_SHARE = 0.05


def build_verdict(result: Evaluation) -> list[str]:
    """Return the evaluation's conclusions in sentences. The first is the one to act on."""
    clean, worst, is_guarded = result.shipped.clean, result.worst_on_color, result.detector == "guarded"
    on_clean_crops = {
        f"{format_headline(result)} Under colour attack, a wrong label is accepted on {worst.count} of {worst.total} "
        f"crops, {worst.value:.1%}.": True,
        f"On clean crops, {clean.correct['shipped'].value:.1%} are right and accepted, "
        f"{clean.rejected['shipped'].value:.1%} rejected and "
        f"{clean.wrong_accepted['shipped'].value:.1%} wrong and accepted.": True,
        f"{clean.color_safe.value:.1%} of the crops are colour-safe, so no colour attack can exceed "
        f"{1 - clean.color_safe.value:.1%} on them. {clean.certified.value:.1%} are certified, and "
        f"{clean.certified_wrong.value:.1%} certified yet wrong.": is_guarded and result.proofs_hold,
    }
    on_baselines = {
        f"Ignoring colour altogether would give {clean.correct['depth_alone'].value:.1%} right and accepted, and "
        f"{clean.wrong_accepted['depth_alone'].value:.1%} wrong and accepted, with or without a colour "
        "attack.": is_guarded and result.inputs == "both",
        "The run's calibration crops were not found, so the baselines were fitted on other crops than the shipped "
        "thresholds were.": not result.baselines_share_calibration,
    }
    lines = [
        *describe_failed_checks(result),
        *select_sentences(on_clean_crops),
        *_describe_stickers(result),
        *select_sentences(on_baselines),
        *_describe_depth_attacks(result),
    ]
    if accepted := result.shipped.unknown_accepted:
        attacked = result.unknown[1].wrong_accepted["shipped"]
        lines.append(
            f"Unknown objects are accepted on {accepted['shipped']} of crops, and under colour attack on {attacked}."
        )
    return [*lines, *describe_coverage_gaps(result), *select_sentences({SYNTHETIC: result.synthetic})]


def requires_action(result: Evaluation) -> bool:
    """Return whether a self-check failed, the model is unusable, or colour attacks often succeed or meet no guard."""
    is_unguarded = result.detector == "centroid" and result.inputs != "normals"
    is_unusable = not result.shipped.clean.correct["shipped"].count
    is_often_fooled = result.worst_on_color.value > _MAX_UNSAFE_SHARE
    return bool(result.failed_check_names) or is_unguarded or is_unusable or is_often_fooled


def describe_failed_checks(result: Evaluation) -> list[str]:
    """Return one warning with the messages of all failed self-checks, or an empty list if none failed."""
    messages = " ".join(result.failed_self_checks)
    warning = f"The true figures may be worse, because the attacks failed their self-checks. {messages}"
    return [warning] if messages else []


def describe_coverage_gaps(result: Evaluation) -> list[str]:
    """Return sentences on the classes, data and files that the figures do not cover."""
    untested = format_list(row.name for row in result.classes if not row.crops)
    sentences = {
        f"No figure covers {untested}: no {result.split} crop of them was judged.": untested,
        NO_TEST_CROPS: result.split == "calibration",
        "Unknown objects were not tried. Give `--unknown DATA`, or use `record --unknown` or "
        "`train --hold-out`.": not result.shipped.unknown_accepted,
        "Only the PyTorch original was evaluated. Give `--model` to evaluate the exported file too.": not result.model,
    }
    return select_sentences(sentences)


def format_headline(result: Evaluation) -> str:
    """Return the verdict's first sentence, which says how far the model can be relied on."""
    clean = result.shipped.clean
    total, unsafe_count = clean.color_safe.total, clean.color_safe.total - clean.color_safe.count
    if not total:
        return "Nothing is known about this model: no crop was tested."
    if not result.proofs_hold:
        return "Do not rely on this model against an attacker: an attack succeeded where a proof rules it out."
    if clean.rejected["shipped"].count == total:
        return f"Do not use this model here: it rejects all {total} clean crops."
    if not clean.correct["shipped"].count:
        return f"Do not use this model here: it accepts the right label on none of the {total} clean crops."
    if result.inputs == "normals":
        return "This network ignores colour, so only changes to depth can alter its answers."
    if result.detector == "centroid":
        return "Do not rely on this model against an attacker: it has no depth guard."
    if unsafe_count <= _MAX_UNSAFE_SHARE * total:
        extent = f"{total - unsafe_count} of these {total}" if unsafe_count else f"these {total}"
        return (
            f"On {extent} crops, no change to colour can get a wrong label accepted, as long as depth can be trusted."
        )
    if not clean.certified.count:
        return f"Do not rely on this model against an attacker: it certifies none of the {total} clean crops."
    if result.worst_on_color.count > clean.wrong_accepted["shipped"].count:
        return "A change to colour can fool this model. If such attacks are possible, act only on certified results."
    return "If attacks on colour are possible, act only on certified results: no proof covers the others."


def _describe_stickers(result: Evaluation) -> list[str]:
    """Return a sentence on what the patch guard proves, and one on what stickers achieved, where each applies."""
    clean, lines = result.shipped.clean, []
    if result.patch_side and result.proofs_hold:
        lines.append(
            f"{clean.patch_safe.value:.1%} of the crops are patch-safe: on them, no sticker of up to "
            f"{result.patch_side:.0%} of the side, with any colour and depth, can get a wrong label accepted. "
            f"{clean.patch_certified.value:.1%} are patch-certified."
        )
    if points := [point for point in result.points if point.threat.shapes_depth]:
        rates = ", ".join(f"{x.wrong_accepted['shipped'].value:.0%} at {x.level:.0%} of the side" for x in points)
        lines.append(f"Stickers that change colour and depth got a wrong label accepted on {rates}.")
    return lines


def _describe_depth_attacks(result: Evaluation) -> list[str]:
    """Return a sentence for each of two attacks that change depth, if the evaluation ran it."""
    if result.inputs == "color":
        return []
    points, lines = {point.threat: point for point in result.points}, []
    for threat, attack in (
        (Threat(budget=8, inputs="both"), "8 grey levels on both colour and normals"),
        (Threat(budget=255, patch_side=0.5, blanks_depth=True), "a patch that also blanks a quarter of the depth"),
    ):
        if threat in points:
            share = points[threat].wrong_accepted["shipped"]
            # Only a figure above what colour alone could reach shows that the change to depth did the harm.
            prefix = "Depth is not defended: with" if share.count > result.color_ceiling.count else "With"
            lines.append(f"{prefix} {attack}, {share} of {share.total} crops are wrong and accepted.")
    return lines
