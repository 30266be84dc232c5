"""Registers gpurt with transformers."""

from gpurt.torch.transformers import attention, experts


def register_transformers() -> None:
    """Let transformers 5 take ``experts_implementation="gpurt"`` and ``attn_implementation="gpurt"``.

    Call it before you load a model; calling it again is harmless. With gpurt's experts, ``from_pretrained`` keeps an
    fp8 or MXFP4 checkpoint quantized, and refuses checkpoints with any other quantization. It raises ImportError if
    transformers 5 is not installed.
    """
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, modeling_utils
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface

    from gpurt.torch.transformers import masks, quantizer  # They import transformers.

    ExpertsInterface.register("gpurt", experts.forward)
    FP8ExpertsInterface.register("gpurt", quantizer.refuse_late_switch)
    AttentionInterface.register("gpurt", attention.forward)
    AttentionMaskInterface.register("gpurt", masks.make_mask)  # Without one, padding would be ignored.
    if not hasattr(choose := PreTrainedModel.get_correct_attn_implementation, "knows_gpurt"):
        PreTrainedModel.get_correct_attn_implementation = attention.checking(choose)
    # The registry of quantizers cannot serve here, because it never sees which experts were asked for.
    if not hasattr(choose := modeling_utils.get_hf_quantizer, "knows_gpurt"):
        modeling_utils.get_hf_quantizer = quantizer.taking_over(choose)
