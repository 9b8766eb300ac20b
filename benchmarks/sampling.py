"""What choosing one of 150,000 tokens costs, with a model that only looks its logits up."""

import tempfile
import timeit

import torch

import docc.pytorch
from docc.exporter import Extras, write_folder
from docc.runtime import Generator, GraphExecutor
from docc.runtime.manifest import Bundle

VOCABULARY, TOKENS = 150_000, 200
CASES = [
    {},
    {"temperature": 0.8},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 0.8, "top_p": 0.1},
    {"temperature": 0.8, "top_k": 1000},
]


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = torch.nn.Buffer(2 * torch.randn(4, VOCABULARY))

    def forward(self, ids):
        return self.rows[ids[:, 0] % 4]


def microseconds(work):
    return 1e6 * min(timeit.repeat(work, number=1, repeat=5)) / TOKENS


with tempfile.TemporaryDirectory() as folder:
    extras = Extras(settings={"generator": {"max_length": TOKENS, "stop_tokens": []}})
    plain = docc.pytorch.export(Lookup(), torch.tensor([[0]]), folder)
    write_folder(folder, Bundle.read(plain), GraphExecutor(plain).params, extras)
    llm = Generator(folder)
llm.threads = 1
print(f"{1000 * llm.benchmark(number=TOKENS).min:6.0f} µs a token for the model alone")
for case in CASES:
    spent = microseconds(lambda case=case: list(llm.generate([0], TOKENS, **case)))
    print(f"{spent:6.0f} µs with {case or 'the likeliest token'}")
