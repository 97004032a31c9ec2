"""Pairing colour and depth images by time stamp. An image's partner is its match in the other stream."""

import numpy as np
import pytest
from bags import COLOR_TOPIC, DEPTH, DEPTH_TOPIC, RGB, Bag

from edge_rgbd import InputError
from edge_rgbd.sources.pairing import Pairing


def add_image(pairing, stream, stamp_ns, item):
    return [pair[:2] for pair in pairing.add(stream, stamp_ns, item)]


def pair_streams(color_ms, depth_ms, depth_delay_ms=0):
    """Feed the stamps in their order of arrival. Return the pairs of stamps, and the count of unpaired images."""
    arrivals = [(ms, "color", ms) for ms in color_ms] + [(ms + depth_delay_ms, "depth", ms) for ms in depth_ms]
    pairing = Pairing()
    pairs = [
        pair for _, stream, ms in sorted(arrivals) for pair in add_image(pairing, stream, round(1e6 * (ms + 999)), ms)
    ]
    return pairs + [pair[:2] for pair in pairing.finish()], sum(event.images for event in pairing.take_unpaired())


@pytest.mark.parametrize("rate", [5, 6, 15, 30, 60])
@pytest.mark.parametrize("phase", [0, 0.2, 0.45, 0.5, -0.3, -0.5])
@pytest.mark.parametrize("delay_periods", [0, 2.3])
def test_unsynchronised_streams_at_the_same_rate_are_fully_paired(rate, phase, delay_periods):
    period = 1000 / rate
    color, depth = (np.arange(40) + np.random.default_rng(0).uniform(-0.01, 0.01, (2, 40)) + [[0], [phase]]) * period
    assert pair_streams(color, depth, delay_periods * period) == (list(zip(color, depth, strict=True)), 0)


def test_a_slower_stream_gets_the_nearest_images_of_a_faster_one():
    pairs, unpaired = pair_streams(np.arange(0, 3000, 100), np.arange(0, 3000, 300) + 110)
    assert pairs == [(ms + 100, ms + 110) for ms in range(0, 3000, 300)]
    assert unpaired == 20


def test_a_lost_image_does_not_pair_its_partner_with_a_neighbour():
    stamps = list(range(0, 2000, 100))
    pairs, unpaired = pair_streams(stamps[:7] + stamps[8:], stamps[:8] + stamps[10:])
    assert pairs == [(ms, ms) for ms in stamps[:7] + stamps[10:]]
    assert unpaired == 3


def test_throttled_streams_that_show_different_moments_are_not_paired():
    assert pair_streams(range(0, 5000, 1000), range(400, 5000, 1000)) == ([], 10)


def test_synchronised_streams_are_paired_without_delay():
    pairing = Pairing()
    for ms in range(33, 330, 33):
        assert add_image(pairing, "color", ms * 10**6, ms) == []
        assert add_image(pairing, "depth", (ms + 9) * 10**6, ms) == [(ms, ms)]


def test_an_image_with_a_repeated_stamp_is_ignored():
    pairing = Pairing()
    assert [add_image(pairing, stream, 5, stream) for stream in ("color", "depth") * 2] == [
        [],
        [("color", "depth")],
        [],
        [],
    ]


def test_images_without_stamps_pair_with_the_latest():
    pairing = Pairing()
    arrivals = enumerate(["color", "color", "depth", "depth", "depth", "color"])
    assert [pair for number, stream in arrivals for pair in add_image(pairing, stream, 0, number)] == [(1, 2), (5, 4)]


def test_pairing_goes_on_when_the_clock_is_set_back():
    pairing = Pairing()
    arrivals = [("color", 900), ("depth", 900), ("color", 933), ("color", 33), ("depth", 33)]
    assert [pair for stream, ms in arrivals for pair in add_image(pairing, stream, ms * 10**6, ms)] == [
        (900, 900),
        (33, 33),
    ]


def test_run_counts_every_image_without_a_partner(cli, exported, tmp_path):
    bag = Bag(tmp_path)
    for number in range(10):
        bag.image(COLOR_TOPIC, RGB, "rgb8", 66.7 * number)
        if number not in (4, 9):
            bag.image(DEPTH_TOPIC, DEPTH, "16UC1", 66.7 * number + 20)
    result = cli("run", exported(), "--source", bag.write(), "--json")
    assert len(result.out.splitlines()) == 8
    assert "2 dropped (2 of them colour or depth images that found no partner)" in result.err


def test_streams_on_different_clocks_are_an_error(tmp_path):
    with pytest.raises(InputError, match="no images from the same moment"):
        Bag(tmp_path).image(COLOR_TOPIC, RGB, "rgb8").image(DEPTH_TOPIC, DEPTH, "16UC1", 9000).read()
