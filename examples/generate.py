"""Generates text with a mixture-of-experts model whose experts run on gpurt, and prints tokens a second.

    python examples/generate.py openai/gpt-oss-20b
    python examples/generate.py Qwen/Qwen3-30B-A3B-FP8 --prompt "A ragged dot is" --tokens 256

An fp8 or MXFP4 checkpoint stays quantized. Without a GPU it runs too, but the speed means nothing.
"""

from __future__ import annotations

import argparse
import time

import transformers

import gpurt.torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--prompt", default="A mixture of experts is", help="the text to continue")
    parser.add_argument("--tokens", type=int, default=128, help="how many to generate")
    parser.add_argument("--compile", action="store_true", help="on a GPU, decode with torch.compile and CUDA graphs")
    arguments = parser.parse_args()
    if arguments.tokens < 1 or not arguments.prompt:
        parser.error("it needs a prompt, and at least one token to generate")

    gpurt.torch.register_transformers()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.checkpoint, experts_implementation="gpurt", device_map="auto", use_kernels=False
    )
    prompt = tokenizer(arguments.prompt, return_tensors="pt", return_token_type_ids=False).to(model.device)
    options = {"min_new_tokens": arguments.tokens, "max_new_tokens": arguments.tokens, "do_sample": False}
    if arguments.compile:
        options["cache_implementation"] = "static"  # With this cache, transformers compiles each step of decoding.

    for _ in range(2):  # The first run builds the kernels.
        began = time.perf_counter()
        tokens = model.generate(**prompt, **options)[0].tolist()
        seconds = time.perf_counter() - began

    print(tokenizer.decode(tokens))
    print(f"{model.get_memory_footprint() / 2**30:.2f} GiB of weights on {model.device}")
    print(f"{arguments.tokens} tokens in {seconds:.2f} s: {arguments.tokens / seconds:.1f} tokens a second")


if __name__ == "__main__":
    main()
