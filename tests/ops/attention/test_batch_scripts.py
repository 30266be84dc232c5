"""One script serves packed and paged batches of any size, and checks each call's values."""

import numpy as np
import pytest
from attention_support import assert_matches, operands, paged, reference

import gpurt as rt


def upload(device, *arrays):
    return [rt.asarray(each, device=device) for each in arrays]


def test_packed_batches_share_a_script(gpu, traces):
    for step, totals in enumerate(([0, 30, 70], [0, 5, 5, 90, 131], [0, 64]), 1):
        values, sinks = operands(1, queries=totals[-1] + 2, keys=totals[-1] + 2), np.arange(4, dtype="f4") / step
        *arrays, there, logits = upload(gpu, *values[:3], np.array(totals, np.int32), sinks)
        got = rt.attention(*arrays, cu_seqlens=(there, there), softcap=1.5 * step, sinks=logits, impl="portable")
        assert_matches([got], *reference(*values, cu_seqlens=(totals, totals), softcap=1.5 * step, sinks=sinks))
    assert len(traces) == 1


def test_a_script_checks_each_calls_totals(gpu, traces):
    values = operands(1)
    arrays = upload(gpu, *values[:3])

    def call(totals, softcap=2.0):
        return rt.attention(*arrays, cu_seqlens=(totals, totals), softcap=softcap, impl="portable")

    for totals in ([0, 30, 70], [0, 0, 41]):
        assert_matches([call(totals)], *reference(*values, cu_seqlens=(totals, totals), softcap=2.0))
    assert len(traces) == 1
    with pytest.raises(ValueError, match="fall from 30 to 20"):
        call([0, 30, 20])
    with pytest.raises(ValueError, match="None for no cap"):
        call([0, 30, 70], -2.0)


def test_paged_batches_share_a_script(gpu, traces):
    for batch, keys in ((2, 64), (3, 112), (5, 32)):
        values, lengths = operands(batch, queries=1, keys=keys), keys - np.arange(batch, dtype=np.int32)
        *arrays, table, there = upload(gpu, values[0], *paged(*values[1:3], 16, lengths), lengths)
        got = rt.attention(*arrays, page_table=table, lengths=(None, there), impl="portable")
        assert_matches([got], *reference(*values, lengths=(None, lengths)))
    assert len(traces) == 1


def test_a_script_checks_each_calls_pages(gpu, traces):
    values = operands(keys=32)
    for seed in range(2):
        *caches, table = paged(*values[1:3], 16, seed=seed)
        arrays = upload(gpu, values[0], *caches)
        assert_matches([rt.attention(*arrays, page_table=table.tolist(), impl="portable")], *reference(*values))
    assert len(traces) == 1
    with pytest.raises(ValueError, match="is 7, but k and v have 7 pages"):
        rt.attention(*arrays, page_table=[[0, 1], [2, 7]], impl="portable")


def test_plans_explain_themselves_and_run(gpu):
    values, totals = operands(1, keys=64), ([0, 30, 70], [0, 9, 60])
    q, k, v, k_pages, v_pages, table = upload(gpu, *values[:3], *paged(*values[1:3], 16))
    plan = rt.plan(rt.attention, q, k, v, cu_seqlens=totals, softcap=2.0, impl="portable")
    assert "flash attention" in plan.explain()
    assert_matches([plan(q, k, v, cu_seqlens=totals)], *reference(*values, cu_seqlens=totals, softcap=2.0))
    plan = rt.plan(rt.attention, q, k_pages, v_pages, page_table=table, impl="portable")
    assert "flash attention" in plan.explain()
    assert_matches([plan(q, k_pages, v_pages, page_table=table)], *reference(*values))
