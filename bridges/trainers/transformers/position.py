"""The Trainer's place in its data, which is counted in samples so that it outlives a batch size.

The stock Trainer works it out from the step alone. That skips or repeats samples without a word
once the global batch has changed.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from statetree.extend import ceil_div

_ROUNDING = 1e-4  # of a count of batches that comes from the Trainer's fractional epoch


class Lengths(NamedTuple):
    """What the Trainer's `set_initial_training_values` returns."""

    epochs: int
    steps_per_epoch: int
    examples: int
    train_samples: float
    global_batch: int
    batches_per_epoch: int
    max_steps: int


@dataclass(frozen=True)
class Batching:
    """`rows` is the size of one batch on all ranks together, and a step takes `accumulation`."""

    rows: int
    accumulation: int
    has_length: bool


@dataclass(frozen=True)
class Position:
    """`samples` of the epoch number `epoch` have been trained on, `global_batch` to a step.

    A run that is measured in epochs takes `extra_steps` more than it would have with this global
    batch from its start.
    """

    epoch: int
    samples: int
    global_batch: int
    extra_steps: int = 0


class Start(NamedTuple):
    """Where a run begins: in which epoch, and after how many of its batches."""

    epoch: int = 0
    batches: int = 0
    extra_steps: int = 0


def position_at(epoch: float, lengths: Lengths, batching: Batching, extra_steps: int) -> Position:
    """The position at the Trainer's `state.epoch`."""
    whole = int(epoch)
    if whole and whole == epoch and not batching.has_length:
        whole -= 1  # a stream's epoch only seems to end at `max_steps`
    samples = round((epoch - whole) * lengths.batches_per_epoch) * batching.rows
    return Position(whole, samples, batching.rows * batching.accumulation, extra_steps)


def estimate(epoch: float, step: int, lengths: Lengths, batching: Batching) -> Position:
    """The position of a stock checkpoint, which records only its step and its fractional epoch."""
    global_batch = batching.rows * batching.accumulation
    whole, steps = divmod(step, lengths.steps_per_epoch)
    batches = (epoch - whole) * lengths.batches_per_epoch
    if not batching.has_length or abs(batches - steps * batching.accumulation) < _ROUNDING:
        return Position(whole, steps * global_batch, global_batch)
    return Position(int(epoch), math.floor(epoch % 1 * lengths.examples + _ROUNDING), 0)


def start_at(saved: Position, step: int, lengths: Lengths, batching: Batching) -> Start:
    """The last step's boundary that does not lie past `saved`."""
    global_batch = batching.rows * batching.accumulation
    epoch, batches = saved.epoch, saved.samples // batching.rows
    if saved.global_batch != global_batch or batching.has_length:
        batches -= batches % batching.accumulation
    if batching.has_length and batches >= lengths.batches_per_epoch:
        epoch, batches = epoch + 1, 0
    if saved.global_batch == global_batch:
        return Start(epoch, batches, saved.extra_steps)
    done = epoch * lengths.steps_per_epoch + batches // batching.accumulation
    return Start(epoch, batches, step - done)


def before_epoch_end(start: Start, lengths: Lengths, batching: Batching) -> Start:
    """A start between two epochs, moved to where the first has no batch left but has not ended."""
    if start.batches or not (start.epoch and batching.has_length):
        return start
    batches = lengths.steps_per_epoch * batching.accumulation
    return start._replace(epoch=start.epoch - 1, batches=batches)


def lengths_from(
    start: Start, step: int, lengths: Lengths, batching: Batching, counts_epochs: bool
) -> Lengths:
    """The lengths with which a run that is at `step` still ends at its last epoch, or step."""
    max_steps = lengths.max_steps + start.extra_steps * counts_epochs
    if counts_epochs or not batching.has_length:
        return lengths._replace(max_steps=max_steps)
    left = max_steps - step + start.batches // batching.accumulation
    return lengths._replace(epochs=start.epoch + ceil_div(max(left, 0), lengths.steps_per_epoch))
