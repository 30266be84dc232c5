"""The names in the pickles that earlier versions made of an accelerated model and its report."""

from typing import Any

from gpurt.torch.accelerate import Report as Report, switching


def _blank(stock: Any) -> Any:
    return switching.blank(stock)
