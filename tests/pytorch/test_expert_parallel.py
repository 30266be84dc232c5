import pytest
from support import ROOT, finish, start_python


def torchrun(ranks, **environment):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)
    locally = "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"
    script = str(ROOT / "examples" / "expert_parallel.py")
    return finish(start_python(*launcher, *locally, script, GLOO_SOCKET_IFNAME="lo", **environment))[0]


def test_two_gloo_processes_equal_one():
    assert torchrun(2, CUDA_VISIBLE_DEVICES="").count("of 2 on gloo matches one process") == 2


@pytest.mark.usefixtures("torch_gpu")
def test_one_rank_on_nccl():
    assert "of 1 on nccl matches one process" in torchrun(1, NCCL_SOCKET_IFNAME="lo")
