import re

import pytest
from support import ROOT, finish, start_python

pytestmark = pytest.mark.full


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_the_example_prints_both_times_and_a_small_difference(is_pretrained, torch, tmp_path):
    diffusers, arguments = pytest.importorskip("diffusers"), []
    if is_pretrained:
        tiny = {"base_dim": 8, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [True]}
        diffusers.AutoencoderKLWan(**tiny).save_pretrained(tmp_path / "vae")
        arguments = ["--pretrained", str(tmp_path), "--subfolder", "vae", "--latents", "2", "4", "6"]
    out, _ = finish(start_python(str(ROOT / "examples" / "decode_video.py"), *arguments, HF_HUB_OFFLINE=1))
    assert not is_pretrained or "3 frames of 8 x 12" in out
    assert re.search(r"PyTorch: +[\d.]+ ms\ngpurt: +[\d.]+ ms", out)
    assert float(out.split()[-1]) < (5e-2 if torch.cuda.is_available() else 1e-4)
