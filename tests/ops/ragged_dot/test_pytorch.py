import pytest
from support import stall

import gpurt as rt


def expected(torch, lhs, rhs, sizes):
    return torch.cat(
        [rows.float() @ weights.float() for rows, weights in zip(lhs.split(sizes.tolist()), rhs, strict=True)]
    )


def assert_close(torch, got, wanted):
    torch.testing.assert_close(
        torch.from_dlpack(got).float(), wanted, rtol=2**-8 * 1.01, atol=1e-4 * wanted.abs().max().item()
    )


@pytest.fixture
def operands(torch, torch_gpu):
    torch.manual_seed(0)
    lhs, rhs = (torch.randn(shape, dtype=torch.bfloat16, device=torch_gpu) for shape in ((700, 256), (3, 256, 384)))
    sizes = torch.tensor([100, 299, 301], device=torch_gpu)
    rt.ragged_dot(lhs, rhs, sizes)  # compiles, which would otherwise outlast any stall
    return lhs, rhs, sizes


@pytest.mark.usefixtures("most_of_the_gpu")
def test_a_qwen3_layers_experts_run_in_place(torch, torch_device, device):
    pytest.importorskip("transformers", reason="needs transformers, which --full installs")
    from transformers.models.qwen3_moe import Qwen3MoeConfig, modeling_qwen3_moe

    small = {"hidden_size": 64, "moe_intermediate_size": 48, "num_experts": 16}
    config, tokens = (Qwen3MoeConfig(**small), 40) if device.backend == "cpu" else (Qwen3MoeConfig(), 2048)
    torch.manual_seed(0)
    with torch_device:
        layer = modeling_qwen3_moe.Qwen3MoeSparseMoeBlock(config).to(torch.bfloat16)
        for weights in layer.parameters():
            torch.nn.init.normal_(weights, std=0.02)
        x = torch.randn(tokens, config.hidden_size, dtype=torch.bfloat16)
    experts = layer.gate(x)[2].flatten()
    sizes = torch.bincount(experts, minlength=config.num_experts)
    rows = x[experts.argsort() // config.num_experts_per_tok]

    for weights in (layer.experts.gate_up_proj.mT, layer.experts.down_proj.mT):
        plan = rt.plan(rt.ragged_dot, rows, weights, sizes, impl="fused")
        assert plan.impl == ("hopper" if device.info.arch == "sm_90a" else "portable")
        asked = []
        with rt.allocator(lambda nbytes, stream, asked=asked: asked.append(nbytes) or device.allocate(nbytes)):
            out = plan(rows, weights, sizes)
        assert asked == [out.nbytes]  # and so nothing was copied
        assert_close(torch, out, expected(torch, rows, weights.detach(), sizes))
        gate, up = torch.from_dlpack(out).chunk(2, dim=1)
        rows = torch.nn.functional.silu(gate) * up


def test_it_runs_on_pytorchs_current_stream(torch, gpu, operands):
    lhs, rhs, sizes = operands
    wanted, late, out = expected(torch, *operands), torch.zeros_like(lhs), lhs.new_zeros(700, 384)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stall(gpu, stream)
        late.copy_(lhs)
        rt.ragged_dot(late, rhs, sizes, out=out)
        assert_close(torch, out.clone(), wanted)


@pytest.mark.parametrize("kind", ["current", "gpurt", "torch", "handle"])
def test_operands_may_be_dropped_right_after_the_call(torch, gpu, operands, kind):
    wanted, other = expected(torch, *operands), torch.cuda.Stream()
    stream = {"current": None, "gpurt": gpu.stream(), "torch": other, "handle": other.cuda_stream}[kind]
    copies = [operand.clone() for operand in operands]
    stall(gpu, stream)
    out = rt.ragged_dot(*copies, stream=stream)
    del copies
    reused = [torch.full_like(operand, 7) for operand in operands]
    assert_close(torch, out, wanted)
    assert all((each == 7).all() for each in reused)


def test_pytorchs_own_graphs_capture_it(torch, operands):
    lhs, rhs, sizes = operands
    garbage, graph = rt.ragged_dot(*operands), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del garbage
        out = torch.from_dlpack(rt.ragged_dot(lhs, rhs, sizes))
        fixed = rt.ragged_dot(lhs, rhs, [700, 0, 0], out=torch.empty_like(out))
    for values in ([0, 700, 0], [233, 233, 234]):
        sizes.copy_(torch.tensor(values))
        graph.replay()
        assert_close(torch, out, expected(torch, lhs, rhs, sizes))
        assert_close(torch, fixed, lhs.float() @ rhs[0].float())


def test_outputs_can_come_from_pytorchs_pool(torch, operands):
    before = torch.cuda.memory_allocated()
    with rt.allocator(lambda nbytes, stream: torch.empty(nbytes, dtype=torch.uint8, device="cuda")):
        out = rt.ragged_dot(*operands)
    assert torch.cuda.memory_allocated() - before >= out.nbytes
    assert_close(torch, out, expected(torch, *operands))


def test_an_output_that_autograd_tracks_is_refused(torch):
    out = torch.ones(2, 2, requires_grad=True).exp()
    with pytest.raises(ValueError, match="out requires a gradient"):
        rt.ragged_dot(torch.ones(2, 2), torch.ones(1, 2, 2), [2], out=out)
