"""Random sequences of events leave the project equal to a plain model of what it should store."""

import pytest
from acceptance.event_sequence import EventSequence


def test_short_sequence_with_every_kind_of_event(tmp_path):
    sequence = EventSequence(tmp_path, seed=0)

    for _ in range(6):
        sequence.play_step(event_count=2)

    assert len(sequence.event_counts) == len(sequence.events)


@pytest.mark.drill
@pytest.mark.parametrize("seed", range(1, 6))
def test_long_sequence(tmp_path, seed):
    sequence = EventSequence(tmp_path, seed)

    for _ in range(30):
        sequence.play_step(event_count=sequence.rng.choice([1, 1, 2, 3]))

    assert len(sequence.event_counts) == len(sequence.events)
