"""Attention and its backward pass as cuDNN graphs. It fuses only these patterns, so their order and types matter."""

import math
from typing import NamedTuple, Self

from gpurt.dtypes import BOOL, FLOAT32, INT32
from gpurt.libraries.cudnn import Cudnn
from gpurt.libraries.cudnn_graph import ExecutionPlan, Form, Graph, Tensor
from gpurt.ops.attention.problem import Options

# The table of offsets that each array of a ragged graph takes. cuDNN needs some of them to share one.
OFFSETS = {name: f"{name}_offsets" for name in ("q", "k", "v", "output", "stats", "dout", "dk", "dv")}
OFFSETS |= {"dq": "q_offsets", "dq_sums": "q_offsets", "delta": "stats_offsets"}
OFFSETS |= {"dk_heads": "dk_offsets", "dv_heads": "dv_offsets"}


class Layouts(NamedTuple):
    """All that shapes a cuDNN plan. The scale and the seed do not."""

    forms: tuple[tuple[str, Form], ...]  # of the operands and the results, by name
    left: int | None
    right: int | None
    from_end: bool
    dropout: float

    @classmethod
    def of(cls, forms: tuple[tuple[str, Form], ...], settings: Options, reach: int) -> Self:
        """A side of the window hides nothing if it is as wide as ``reach``, so it is left out."""
        left, right = (None if side is None or side >= reach else side for side in settings.band)
        return cls(forms, left, right, settings.from_end, settings.dropout)


def build(library: Cudnn, layouts: Layouts) -> ExecutionPlan:
    attention = _Attention(Graph(library), layouts)
    add_operations = attention.backward if "dout" in dict(layouts.forms) else attention.forward
    add_operations()
    return attention.graph.plan()


class _Attention:
    def __init__(self, graph: Graph, layouts: Layouts) -> None:
        self.graph, self._layouts, self._forms = graph, layouts, dict(layouts.forms)
        self._offsets = {name: graph.memory(name, form) for name, form in layouts.forms if name in OFFSETS.values()}
        self._q, self._k = self._memory("q"), self._memory("k", transposed=True)
        self._scale, self._dtype = graph.memory("scale", Form.dense((1, 1, 1, 1)), on_host=True), self._q.form.dtype
        self._shape = (*self._q.form.shape[:3], self._k.form.shape[3])
        self._queries = self._memory("q_lengths") if "q_lengths" in self._forms else None
        self._keys = self._memory("kv_lengths") if "kv_lengths" in self._forms else None

    def forward(self) -> None:
        graph, scores = self.graph, self._hidden(self._scores())
        row_max = graph.reduce("MAX", scores)
        weights = graph.apply("EXP", graph.apply("SUB", scores, row_max))
        total = graph.reduce("ADD", weights)
        graph.apply("ADD", row_max, graph.apply("LOG", total), into=self._memory("stats"))
        rounded = graph.virtual(Form.dense(self._shape, self._dtype))
        if dropout := self._layouts.dropout:
            kept = graph.apply("MUL", graph.apply("DIV", weights, total), self._kept())
            graph.apply("MUL", kept, graph.scalar(1 / (1 - dropout)), into=rounded)
        else:
            graph.apply("DIV", weights, total, into=rounded)
        graph.matmul(rounded, self._memory("v"), self._memory("output"), m=self._queries, k=self._keys)

    def backward(self) -> None:
        """``delta`` and ``dq_sums`` must not be virtual, or it runs at half the speed, or in quadratic memory."""
        graph, dout, dropout = self.graph, self._memory("dout"), self._layouts.dropout
        delta = graph.reduce("ADD", graph.apply("MUL", dout, self._memory("output")))
        delta = graph.apply("MUL", delta, graph.scalar(1 - dropout), into=self._memory("delta"))
        weights = graph.apply("EXP", self._hidden(graph.apply("SUB", self._scores(), self._memory("stats"))))
        dropping = (self._kept(), graph.scalar(1 / (1 - dropout))) if dropout else ()
        self._key_gradient("dv", self._times(weights, *dropping), dout)

        v = self._memory("v", transposed=True)
        slopes = self._times(graph.matmul(dout, v, m=self._queries, n=self._keys), *dropping[:1])
        slopes = self._times(graph.apply("SUB", slopes, delta), weights, *dropping[1:], self._scale)
        self._key_gradient("dk", slopes, self._q)
        k = graph.transpose(self._k, FLOAT32)
        dq = graph.matmul(slopes, k, self._memory("dq_sums"), m=self._queries, k=self._keys)
        graph.apply("IDENTITY", dq, into=self._memory("dq"))

    def _memory(self, name: str, transposed: bool = False) -> Tensor:
        form, offsets = self._forms[name], self._offsets.get(OFFSETS.get(name, ""))
        return self.graph.memory(name, form.transposed() if transposed else form, offsets=offsets)

    def _times(self, x: Tensor, *factors: Tensor) -> Tensor:
        for factor in factors:
            x = self.graph.apply("MUL", x, factor)
        return x

    def _key_gradient(self, name: str, weights: Tensor, rows: Tensor) -> None:
        """With grouped heads, dk or dv is made for each head and then added up."""
        graph, result = self.graph, self._memory(name)
        is_grouped = result.form.shape[1] < self._shape[1]
        each = result
        if f"{name}_heads" in self._forms:  # If it were virtual, cuDNN would size it for a batch of the longest.
            each = self._memory(f"{name}_heads")
        elif is_grouped:
            each = graph.virtual(Form.dense((*self._shape[:2], *result.form.shape[2:]), self._dtype))
        graph.matmul(graph.transpose(weights, self._dtype), rows, each, m=self._keys, k=self._queries)
        if is_grouped:
            graph.reduce("ADD", each, into=result)

    def _scores(self) -> Tensor:
        scores = self._times(self.graph.matmul(self._q, self._k, m=self._queries, n=self._keys), self._scale)
        return self.graph.apply("ADD", scores, self._memory("mask")) if "mask" in self._forms else scores

    def _kept(self) -> Tensor:
        seed, offset = self._memory("seed"), self._memory("offset")
        return self.graph.bernoulli(self._shape, 1 - self._layouts.dropout, seed, offset)

    def _hidden(self, scores: Tensor) -> Tensor:
        """The scores, with minus infinity past the lengths and outside the band."""
        graph, left, right = self.graph, self._layouts.left, self._layouts.right

        def where(x: Tensor, mode: str, *sides: Tensor) -> Tensor:
            return graph.apply("BINARY_SELECT", x, graph.scalar(-math.inf), graph.apply(mode, *sides, dtype=BOOL))

        def moved(index: Tensor, *steps: tuple[str, Tensor]) -> Tensor:
            for mode, step in steps:
                index = graph.apply(mode, index, step, dtype=INT32)
            return index

        def length(given: Tensor | None, axis: int) -> Tensor:
            return given or graph.scalar(self._shape[axis], INT32)

        if self._queries and self._keys:
            ends = (
                (graph.index(scores, axis, INT32, INT32), end) for axis, end in ((2, self._queries), (3, self._keys))
            )
            scores = where(scores, "LOGICAL_AND", *(graph.apply("CMP_LT", *each, dtype=BOOL) for each in ends))
        from_end = self._layouts.from_end
        if right is not None:
            steps = [("ADD", length(self._keys, 3)), ("SUB", length(self._queries, 2))] if from_end else []
            steps += [("ADD", graph.scalar(right, INT32))] if right else []
            scores = where(scores, "CMP_GE", moved(graph.index(scores, 2), *steps), graph.index(scores, 3))
        if left is not None and from_end and self._queries and self._keys:
            steps = [("ADD", graph.scalar(left + 1, INT32)), ("SUB", self._keys), ("ADD", self._queries)]
            scores = where(scores, "CMP_GT", moved(graph.index(scores, 3), *steps), graph.index(scores, 2))
        elif left is not None:
            reach = graph.scalar(left + 1 - (self._shape[3] - self._shape[2]) * from_end)
            columns = graph.apply("ADD", graph.index(scores, 3, FLOAT32), reach)
            scores = where(scores, "CMP_GT", columns, graph.index(scores, 2, FLOAT32))
        return scores
