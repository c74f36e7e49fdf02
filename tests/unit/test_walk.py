"""The walk over graphs, against a closure that is computed by brute force."""

from hypothesis import given
from hypothesis import strategies as st

from autodist_ray.compiler.walk import walk

numbers = st.integers(0, 9)


@given(st.sets(st.tuples(numbers, numbers)), st.lists(numbers), st.sets(numbers, max_size=3))
def test_all_that_is_reached_comes_once_and_after_what_it_reaches(edges, roots, known):
    following = lambda item: [b for a, b in sorted(edges) if a == item and b < a]
    reached = set(roots) - known
    for _ in range(10):
        reached |= {each for item in reached for each in following(item)} - known
    order = list(walk(roots, following, known))
    assert sorted(order) == sorted(reached)
    assert all(order.index(each) < order.index(item) for item in order for each in set(following(item)) - known)
