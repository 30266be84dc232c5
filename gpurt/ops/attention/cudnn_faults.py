"""The versions and graphs on which cuDNN's attention is known to be wrong, or which its own front end refuses.

The backend API builds most of them without complaint. The facts are from the support checks of cudnn-frontend 1.35,
cuDNN's release notes and PyTorch's own checks.
"""

from gpurt.layout import Ints
from gpurt.ops.attention.problem import AttentionProblem

_HOPPER, _BLACKWELL, _THOR = 9, 10, 11  # major compute capabilities


def refusal(problem: AttentionProblem, release: Ints, arch: str) -> str | None:
    """``release`` is cuDNN's major, minor and patch number."""
    version = ".".join(map(str, release))
    if release < (9, 13) or release == (9, 14, 0):
        return f"needs cuDNN 9.13 or later, other than 9.14.0, and this is {version}"
    major = _major(arch)
    if fault := _fault(problem, release, major):
        return f"is known to be wrong in {version} on {arch} for {fault}"
    if graph := _unsupported_graph(problem, major):
        return f"does not support {graph}"
    return None


def ragged_refusal(problem: AttentionProblem, release: Ints, arch: str) -> str | None:
    """Why no ragged graph can serve. The reason continues "takes cu_seqlens only"."""
    # On sm_8x and sm_12x, its scratch would be the sequences times the longest. Blackwell is untested.
    if _major(arch) != _HOPPER:
        return "on Hopper"
    if release < (9, 18, 1):  # Before it, the backward pass reads scratch that it has not written.
        return "from cuDNN 9.18.1"
    if problem.q.shape[3] % 16 or problem.v.shape[3] % 16:
        return "with head sizes that are multiples of 16"
    if problem.mask or problem.settings.dropout:  # Both are indexed by the plan's shape.
        return "without a mask or dropout"
    return None


def _major(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af")) // 10


def _fault(problem: AttentionProblem, release: Ints, major: int) -> str | None:
    queries, head, value = problem.q.shape[2], problem.q.shape[3], problem.v.shape[3]
    if queries == 1 and major in (_BLACKWELL, _THOR) and (9, 19) <= release <= (9, 25, 0) and release != (9, 24, 1):
        return "one query"
    if queries == 1 and problem.group > 1 and problem.settings.causal and release[:2] == (9, 18):
        return "one causal query with grouped heads"
    if major == _BLACKWELL and head <= 128 < value and (9, 23, 1) <= release < (9, 29):
        return "values of over 128 features with keys of fewer"
    return None


def _unsupported_graph(problem: AttentionProblem, major: int) -> str | None:
    settings, sizes = problem.settings, (problem.q.shape[3], problem.v.shape[3])
    queries, keys = problem.scores_shape[2:]
    takes_wide_heads = major == _HOPPER or (major == _BLACKWELL and sizes == (192, 128))
    if problem.is_backward and max(sizes) > 128 and not takes_wide_heads:
        return "a backward pass with heads of over 128 features on this GPU"
    if settings.from_end and (problem.mask or settings.dropout):
        return 'causal="bottom_right" together with a mask or dropout'
    if (settings.from_end or settings.band[0] is not None) and queries > keys:
        return 'a window or causal="bottom_right" with more queries than keys'
    return None
