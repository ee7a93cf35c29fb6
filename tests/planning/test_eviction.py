"""The pure policy behind `fit`."""

from hypothesis import given
from hypothesis import strategies as st

from memstow.planning._eviction import (
    Candidate,
    Peaks,
    choose_evictions,
    refill_count,
    state_allowance,
)
from memstow.planning._growth import Estimate, Profiles, size_ratio

candidates = st.lists(st.builds(Candidate, st.integers(0, 1000), st.floats(0, 1)), max_size=12)


@given(candidates, st.integers(-10, 5000))
def test_evictions_free_enough_and_no_more_and_skip_nothing_much_cheaper(offered, excess):
    chosen = dict(choose_evictions(offered, excess))
    assert sum(chosen.values()) == max(0, min(excess, sum(each.nbytes for each in offered)))
    for index in chosen:
        skipped = (
            each for other, each in enumerate(offered) if each.nbytes and other not in chosen
        )
        assert all(
            each.seconds_per_byte * 1.5 >= offered[index].seconds_per_byte for each in skipped
        )


def test_the_oldest_goes_first_among_similar_costs():
    offered = [Candidate(10, 1.1), Candidate(10, 1.05), Candidate(10, 0.1)]
    assert choose_evictions(offered, 15) == [(2, 10), (0, 5)]


def test_the_dearer_of_state_and_activations_has_first_claim():
    peaks = Peaks(demand=80, floor=30)
    assert state_allowance(100, peaks, offload_cost=1, recompute_cost=2) == 20
    assert state_allowance(100, peaks, offload_cost=2, recompute_cost=1) == 70
    assert state_allowance(20, peaks, offload_cost=2, recompute_cost=1) == 0


def test_a_replay_brings_back_what_fits_and_at_least_its_minimum():
    assert [refill_count([4, 4, 4, 4], room, 0) for room in (0, 8, 99)] == [1, 2, 4]
    assert refill_count([4, 4, 4, 4], 0, 9) == 3


def shapes(*shape):
    return (("x", shape),)


def test_only_dimensions_that_grew_count():
    assert size_ratio(shapes(2, 300), shapes(8, 100)) == 3
    assert size_ratio(shapes(2, 3, 4), shapes(8, 100)) is None
    assert size_ratio((*shapes(1), ("labels", (1,))), shapes(1)) is None


def test_forecasts_use_the_smallest_shape_that_covers_or_else_extrapolate():
    profiles = Profiles()
    for length in (100, 200, 400):
        profiles.forecast(shapes(length)).note_growth("block", 10 * length, length)
    assert profiles.forecast(shapes(150)).growth("block", 150) == Estimate(2000, 2000)
    assert profiles.forecast(shapes(800)).growth("block", 800) == Estimate(8000, 16000)
    assert profiles.forecast(shapes(100)).growth("block", 200) == Estimate(2000, 4000)
    assert profiles.forecast(shapes(100)).growth("head", 100) is None


def test_the_largest_shape_is_never_forgotten():
    profiles = Profiles()
    profiles.forecast(shapes(1000)).note_growth("block", 7, 1)
    for length in range(200):
        profiles.forecast(shapes(length))
    assert profiles.forecast(shapes(999)).growth("block", 1) == Estimate(7, 7)
