from hypothesis import given, settings
from hypothesis import strategies as st

from parcomp.codegen.loops import Index, Turn, roll


def run(code):
    calls = []
    exec("\n".join(code), {name: lambda *args, name=name: calls.append((name, *args)) for name in "fg"})
    return calls


def line(name, index, turn, buffers=2):
    return f"{name}(", Index(index), ", ", Turn(turn, buffers), ")"


def test_alternating_buffers_roll_into_one_loop():
    lines = [
        x
        for i in range(1, 9)
        for x in (line("f", i + 1, i % 2), line("g", i, (i + 1) % 2), line("g", i, i % 2))
    ]
    assert list(roll(lines)) == [
        "for i in range(1, 9):",
        "    f(i + 1, i % 2)",
        "    g(i, (i + 1) % 2)",
        "    g(i, i % 2)",
    ]


bodies = st.lists(
    st.tuples(st.sampled_from("fg"), st.integers(0, 3), st.integers(0, 1)), min_size=1, max_size=3
)
runs = st.tuples(bodies, st.integers(1, 6), st.integers(-2, 2), st.booleans())


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(runs, max_size=3), st.integers(1, 4))
def test_rolled_code_makes_the_same_calls(stretches, buffers):
    calls = [
        (name, index + k * stride, (turn + k * alternates * stride) % buffers)
        for body, count, stride, alternates in stretches
        for k in range(count)
        for name, index, turn in body
    ]
    assert run(roll([line(*call, buffers) for call in calls])) == calls
