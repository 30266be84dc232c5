"""A trace or an export holds only PyTorch's ops, and torch.compile makes the graphs that it made before."""

import io
import traceback

import pytest
from accelerate_support import Causal, UNet, Viewing, assert_same, chain, conv, gradients, nn, pair, volume, watched
from tensors import assert_near, torch

pytestmark = [
    pytest.mark.usefixtures("gpurt_wins"),
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
    ),
]
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint

MODELS = {
    "transposed": lambda: nn.ConvTranspose3d(8, 8, 2, 2),
    "norm": lambda: nn.GroupNorm(2, 8),
    "u-net": lambda: nn.Sequential(UNet(), nn.BatchNorm3d(8)).eval(),
    "unknown code": lambda: Viewing(chain()),
}
RECORDERS = {
    "trace": lambda model, x: torch.jit.trace(model, x),
    "script": lambda model, x: torch.jit.script(model),
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("how", RECORDERS)
def test_a_recording_holds_only_pytorchs_ops(torch_device, how, name):
    (ours, stock), x = pair(MODELS[name](), torch_device), volume(torch_device)
    recorded = RECORDERS[how](ours, x)
    if isinstance(recorded, torch.jit.ScriptModule):
        torch.jit.save(recorded, io.BytesIO())
        ops = [node.kind() for node in recorded.inlined_graph.nodes()]
    else:
        ops = [str(node.target) for node in recorded.graph.nodes]
    assert not [op for op in ops if "gpurt" in op]
    assert_same(recorded, stock, x, layers=0)
    assert_same(ours, stock, x)


class Keyed(UNet):
    def forward(self, x, *, scale=2):
        return scale * self.stem(x)


@pytest.mark.parametrize("build", [conv, chain, UNet, Keyed, lambda: nn.Sequential(Causal(8, 8, 3), UNet())])
def test_fx_finds_the_same_graph(build):
    assert len({torch.fx.symbolic_trace(each).code for each in pair(build())}) == 1


@pytest.mark.full
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_an_onnx_file_is_what_it_was(torch_device, dynamo, tmp_path):
    onnx = pytest.importorskip("onnx", reason="--full installs it")

    def exported(model):
        torch.onnx.export(model, (volume(torch_device),), tmp_path / "model.onnx", dynamo=dynamo, verbose=False)
        return [(node.domain, node.op_type) for node in onnx.load(tmp_path / "model.onnx").graph.node]

    ours, stock = pair(MODELS["u-net"](), torch_device)
    assert exported(ours) == exported(stock)


def graphs_of(model, x, **options):
    """The code of each graph, and the result. gpurt's eager paths must neither run nor be compiled."""
    torch._dynamo.reset()
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph.code) or graph, **options)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        result, eager_layers = watched(compiled, x)
    assert not eager_layers
    assert not [code for code in torch._dynamo.convert_frame.input_codes.seen if is_ours(code())]
    return graphs, result


def is_ours(code):
    return code and ("gpurt/torch" in code.co_filename or "by gpurt" in code.co_filename)


@pytest.mark.parametrize(
    ("build", "convolutions"),
    [(conv, 1), (MODELS["transposed"], 1), (MODELS["norm"], 0), (UNet, 5), (lambda: Viewing(Causal(8, 8, 3)), 1)],
)
def test_a_switched_model_compiles_whole(torch_device, build, convolutions):
    (ours, stock), x = pair(build().bfloat16(), torch_device), volume(torch_device, dtype=torch.bfloat16)
    (graph,), result = graphs_of(ours, x, fullgraph=True)
    assert_near(result, stock(x), 3e-2)
    assert result.stride() == stock(x).stride()
    is_tuned = not x.is_cuda or torch.cuda.get_device_capability() == (9, 0)
    assert graph.count("ops.gpurt.conv3d") == convolutions * is_tuned


class Breaking(nn.Module):
    def forward(self, x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2


class Checkpointed(UNet):
    def forward(self, x):
        return self.head(checkpoint(self.stem, x, use_reentrant=False))


def broken_u_net():
    (model := UNet()).stem.insert(1, Breaking())
    return model


@pytest.mark.parametrize(
    "build", [lambda: nn.Sequential(*chain(), Breaking(), *chain(), UNet()), broken_u_net, Checkpointed]
)
def test_there_are_no_more_graphs_than_before(torch_device, build):
    (ours, stock), x = pair(build(), torch_device), volume(torch_device)
    assert len(graphs_of(ours, x)[0]) == len(graphs_of(stock, x)[0]) > 0
    torch._dynamo.reset()
    assert_near(gradients(ours, x, torch.compile(ours, backend="aot_eager")), gradients(stock, x), 1e-4)


def test_modules_of_many_classes_compile_one_by_one(torch_device):
    """Dynamo keeps at most eight versions of one code object."""
    for index in range(10):
        exec(f"def forward(self, x): return self.stem[1](x) + {index}", members := {"__name__": __name__})
        ours, _ = pair(type(f"Net{index}", (UNet,), {"forward": members["forward"]})(), torch_device)
        torch.compile(ours, backend="eager", fullgraph=True)(volume(torch_device))


@pytest.mark.full
@pytest.mark.parametrize("has_metadata", [False, True])
def test_segresnet_has_no_more_graph_breaks(torch_device, has_metadata):
    from tiny_models import segresnet

    x = torch.randn(1, 4, 4, 4, 4, device=torch_device)
    x = pytest.importorskip("monai.data").MetaTensor(x) if has_metadata else x
    found, expected = (torch._dynamo.explain(each)(x) for each in pair(segresnet(), torch_device))
    assert found.graph_break_count == expected.graph_break_count
    assert has_metadata or not found.graph_break_count


def test_a_traceback_quotes_the_right_line():
    with pytest.raises(RuntimeError) as error:
        pair(chain())[0](volume()[:, :7])
    lines = {each.line for each in traceback.extract_tb(error.tb) if "by gpurt" in each.filename}
    assert lines == {"return eager(self, *args, **kwargs)"}
