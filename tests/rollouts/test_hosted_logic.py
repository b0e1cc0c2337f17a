from hypothesis import given, settings, strategies as st

from dsec_rollouts.job import Board
from dsec_schemas import listening

seeded = settings(derandomize=True, database=None)


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2**64 - 1), st.binary(max_size=40))), st.integers(1, 60))
def test_frames_survive_any_cutting(frames, size):
    stream, buffer, taken = b"".join(listening.frame(*one) for one in frames), bytearray(), []
    for start in range(0, len(stream), size):
        buffer += stream[start : start + size]
        taken += listening.take_frames(buffer)
    assert (taken, buffer) == (frames, b"")


@seeded
@given(st.lists(st.tuples(st.sampled_from(["add", "remove", "poll", "restart"]), st.integers(1, 5))))
def test_a_cursor_gives_each_open_item_once_and_all_again_after_a_restart(events):
    board, cursor, still_open, unseen = Board(), "", [], []
    for item, (event, number) in enumerate(events):
        if event == "add":
            board.add(item, item)
            still_open.append(item)
            unseen.append(item)
        elif event == "remove" and still_open:
            board.remove(gone := still_open.pop(number % len(still_open)))
            unseen = [other for other in unseen if other != gone]
        elif event == "restart":
            board, unseen = Board(), list(still_open)
            for other in still_open:
                board.add(other, other)
        elif event == "poll":
            page = board.after(cursor, number)
            assert [other for _, other in page] == unseen[:number]
            cursor, unseen = page[-1][0] if page else cursor, unseen[number:]
