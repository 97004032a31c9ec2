"""The bounded set of TF frame names for objects."""

from edge_rgbd.robot.frame_names import POOL_SIZE, FrameNames


def assign_names(stamps_s):
    """Name one new track at each stamp, and the track 1000 at all of them. Return the new tracks' names."""
    names, assigned = FrameNames(), []
    for track_id, stamp_s in enumerate(stamps_s, start=1001):
        names.advance_time(round(stamp_s * 1e9))
        assert names.assign_name("mug", 1000) == "mug_r1"
        assigned.append(names.assign_name("mug", track_id))
    return assigned


def test_early_tracks_are_named_by_their_id():
    assert FrameNames().assign_name("red can", 7) == "red_can_7"


def test_a_name_is_reused_only_after_twice_the_cache_time():
    names = assign_names(range(1000))
    assert set(names) == {f"mug_r{number}" for number in range(2, 23)}
    assert all(name not in names[index + 1 : index + 21] for index, name in enumerate(names))


def test_an_exhausted_pool_gives_no_name_until_one_expires():
    names = assign_names([index / 10 for index in range(250)])
    assert names[POOL_SIZE - 1 : 201] == [None] * (202 - POOL_SIZE)
    assert names[201] == names[0]


def test_a_forward_jump_frees_no_name():
    assert len(set(assign_names([1, 2, 5000, 5001]))) == 4


def test_after_a_reset_unused_names_come_first_and_the_pool_recovers():
    names = assign_names(list(range(30)) * 20)
    assert not set(names[:30]) & set(names[30:60])
    assert None not in names
    assert len(set(names)) < POOL_SIZE
