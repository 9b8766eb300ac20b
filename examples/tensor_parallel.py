"""An MLP whose weights are split over several processes.

    torchrun --nproc-per-node 2 examples/tensor_parallel.py

Each rank holds a slice of the hidden layer. docc compiles both matrix products, and leaves the
all-reduce that joins the slices to `torch.distributed`, in the middle of its one native call.
For several machines, add torchrun's `--nnodes` and `--rdzv-endpoint`.
"""

import torch
import torch.distributed as dist
from torch import nn

WIDTH, HIDDEN = 256, 1024


class ShardedMLP(nn.Module):
    """One rank's share of `down(gelu(up(x)))`."""

    def __init__(self, up: nn.Linear, down: nn.Linear, rank: int, ranks: int) -> None:
        super().__init__()
        self.up_weight = nn.Parameter(up.weight.tensor_split(ranks)[rank].clone())
        self.up_bias = nn.Parameter(up.bias.tensor_split(ranks)[rank].clone())
        self.down_weight = nn.Parameter(down.weight.tensor_split(ranks, dim=1)[rank].clone())
        self.down_bias = down.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = nn.functional.gelu(nn.functional.linear(x, self.up_weight, self.up_bias))
        y = nn.functional.linear(hidden, self.down_weight)
        dist.all_reduce(y)
        return y + self.down_bias


@torch.no_grad()
def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # Every rank makes the same model and the same input.
    up, down, x = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH), torch.randn(32, WIDTH)

    graphs: list[dict] = []
    shard = ShardedMLP(up, down, rank, ranks)
    model = torch.compile(shard, backend="docc", options={"on_compile": graphs.append})
    torch.testing.assert_close(model(x), down(nn.functional.gelu(up(x))))

    left = ", ".join(name for graph in graphs for name in graph["fallbacks"])
    print(f"rank {rank} of {ranks} agrees with the whole MLP; left to PyTorch: {left}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
