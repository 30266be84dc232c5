"""The names in the pickles that earlier versions made of an accelerated model and its report."""

from gpurt.torch.accelerate import Report as Report
from gpurt.torch.accelerate.switching import blank as _blank  # noqa: F401
