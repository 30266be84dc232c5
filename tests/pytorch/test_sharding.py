from pathlib import Path

from support import finish, run_python, start_python


def test_dtensors_on_two_gloo_ranks_equal_float64(tmp_path):
    script, store = str(Path(__file__).with_name("sharded_ranks.py")), str(tmp_path / "store")
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1}
    ranks = [start_python(script, rank, store, **environment) for rank in "01"]
    try:
        assert [finish(rank)[0].strip() for rank in ranks] == ["all match"] * 2
    finally:
        for rank in ranks:
            rank.kill()


def test_a_pytorch_without_distributed_gets_no_rules():
    code = """
        import sys, torch, torch._dynamo
        torch.distributed.is_available = lambda: False
        import gpurt.torch
        print("gpurt.torch.sharding" in sys.modules, gpurt.torch.matmul(torch.ones(2), torch.ones(2)).item())
    """
    assert run_python(code) == "False 2.0"
