"""One library node: a matrix product that keeps a strip of a row of sums in registers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from docc.codegen.body import Body
from docc.codegen.tasks import write_result
from docc.passes.implement import Plan, Planned, Site
from docc.sdfg import Field, Graph, Library
from docc.sdfg.operations import Matmul
from docc.sdfg.scalar import Expr, const, guarded, widen, within
from docc.sdfg.symbolic import Size, ceil_div, smaller

WIDTH = 16


@dataclass(frozen=True)
class StripMatmul(Planned):
    """[*batch, m, k] times a matrix that is cut into strips: [*batch, strips, k, WIDTH]."""

    columns: Size

    def expand(self, graph: Graph, *operands: Field) -> Field:
        """What it means, for the interpreter."""
        a, b = operands

        def element(*at: Size) -> Expr:
            *batch, k, n = at
            return b.at(*batch, n // WIDTH, k, n % WIDTH)

        whole = Field.of((*b.shape[:-3], a.shape[-1], self.columns), element)
        return Matmul().expand(graph, a, whole)


def matmul_plans(site: Site) -> Iterator[Plan]:
    node = site.node
    if not isinstance(node.operation, Matmul) or any(0 in x.shape for x in node.operands):
        return
    a, b = node.operands
    *batch, depth, columns = b.shape

    def element(*at: Size) -> Expr:
        *batch, strip, k, lane = at
        n = strip * WIDTH + lane
        return guarded(b.at(*batch, k, n), within(n, columns))

    def apply(graph: Graph) -> None:
        # If b is a weight, docc moves this copy into `prepare`.
        strips = graph.pack(Field.of((*batch, ceil_div(columns, WIDTH), depth, WIDTH), element))
        graph.add(replace(node, operation=StripMatmul(columns), operands=(a, strips)))

    yield Plan("strips", 0, apply)


def write_matmul(body: Body, node: Library) -> None:
    a, b = node.operands
    *batches, rows, columns = node.shape
    dtype = node.result.dtype
    sums = body.array(dtype, WIDTH, "sums")
    with body.loops([*batches, b.shape[-3], rows]) as (*batch, strip, m):
        with body.loop(WIDTH) as lane:
            body.store(sums.at(lane), const(0, dtype))
        with body.loops([a.shape[-1], WIDTH]) as (k, lane):
            product = widen(a.at(*batch, m, k)) * widen(b.at(*batch, strip, k, lane))
            body.store(sums.at(lane), sums.at(lane) + product)
        with body.loop(WIDTH, stop=smaller(WIDTH, columns - strip * WIDTH)) as lane:
            # This applies whatever was fused into the node, such as a bias and an activation.
            write_result(body, node, [*batch, m, strip * WIDTH + lane], sums.at(lane))
