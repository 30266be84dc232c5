"""Chooses between a dense cuDNN plan for one shape, which is faster, and a ragged plan that many shapes share.

Each kind of layer starts static and turns dynamic, as torch.compile does. Self-attention up to 4,096 takes at most 11
plans: four for the first shapes, four for the powers of two from 512, and three ragged ones.
"""

import threading
from collections.abc import Hashable

from gpurt import symbols
from gpurt.forks import freed_in_children
from gpurt.layout import Ints, next_power_of_two
from gpurt.ops.attention.problem import AttentionProblem

SHORTEST_PLAN = 256
_EXACT_SHAPES, _KEPT_LAYERS = 4, 1024

_first_shapes: dict[Hashable, set[Ints]] = {}  # Nothing is ever dropped, since scripts rely on the answers.
_lock = freed_in_children(threading.Lock())


def planned_length(length: int) -> int:
    """The length of the ragged plan that serves ``length``, which is a power of four."""
    power = max(next_power_of_two(length), SHORTEST_PLAN)
    return power if power.bit_length() % 2 else 2 * power


def layer(problem: AttentionProblem) -> Hashable:
    """What the calls of one kind of layer have in common, whatever their batch and lengths."""
    sizes = problem.q.shape[1::2], problem.v.shape[1::2]
    options = problem.settings.causal, problem.settings.window, problem.has_lengths, problem.is_packed
    return problem.device, problem.dtype, symbols.pin(sizes), options, problem.is_backward


def is_exact(problem: AttentionProblem) -> bool:
    """Whether the problem gets a dense plan of its own. The answer for a shape never changes."""
    if problem.is_packed:
        return False
    batch, _, queries, keys = problem.scores_shape
    return symbols.decide(_is_exact, layer(problem), problem.has_lengths, batch, queries, keys)


def _is_exact(kind: Hashable, has_lengths: bool, *shape: int) -> bool:
    if not has_lengths and all(each > SHORTEST_PLAN and each.bit_count() == 1 for each in shape[1:]):
        return True
    with _lock:
        if kind not in _first_shapes and len(_first_shapes) >= _KEPT_LAYERS:
            return False
        shapes = _first_shapes.setdefault(kind, set())
        if len(shapes) < _EXACT_SHAPES:
            shapes.add(shape)
        return shape in shapes
