"""Registers gpurt with transformers."""

from gpurt.torch.transformers import attention, experts


def register_transformers() -> None:
    """Make ``experts_implementation="gpurt"`` and ``attn_implementation="gpurt"`` work, in transformers 5."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register("gpurt", experts.forward)
    AttentionInterface.register("gpurt", attention.forward)
    AttentionMaskInterface.register("gpurt", attention.make_mask)  # Without one, padding would be ignored.
    if not hasattr(choose := PreTrainedModel.get_correct_attn_implementation, "knows_gpurt"):
        PreTrainedModel.get_correct_attn_implementation = attention.checking(choose)
