"""As exporting.py, for what docc 0.2 has added. It may use only what its manual shows."""

import pickle
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import docc.pytorch
import docc.runtime
from docc.runtime import Generator, GraphExecutor


def play(run, steps):
    """What each step gives, in one session of `run`."""
    session, results = run.session(), []
    for command, *given in steps:
        result = []
        match command:
            case "call":
                result = session.entry(given[0])(**given[1])
            case "generate":
                result = [np.int64([*run.generate(given[0], 6, 0.9, 20, 0.9, 5, session=session)])]
            case "copy":
                session = session.copy()
            case "reset":
                session.reset()
            case "seed":
                session.seed(*given)
            case "file":
                run.load_params(*given)
        results.append([np.array(x) for x in result])
    return results


def record(name, steps, kind=GraphExecutor):
    """The first step must be a call. The pickle has made it once."""
    run, inputs = kind(name, "cpu"), steps[0][2]
    run(**inputs)
    facts = {"pickled": pickle.dumps(run), "after_pickle": [np.array(x) for x in run(**inputs)]}
    facts |= {"steps": steps, "results": play(kind(name, "cpu"), steps)}
    Path(f"{name}.record").write_bytes(pickle.dumps(facts))


def call(entry="forward", **inputs):
    return "call", entry, {name: x.numpy() for name, x in inputs.items()}


class Log(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Buffer(torch.zeros(100, 4))
        self.count = nn.Buffer(torch.ones(1, dtype=torch.int64))

    def forward(self, x, gain):
        self.rows[self.count] = x * gain
        self.count += 1
        return self.rows.sum(0)

    def peek(self, at):
        return self.rows[at]


def log():
    """State, of which part starts as zeros, two entries, and inputs that need their names."""
    append = [call(gain=torch.randn(1, 4), x=torch.randn(1, 4)) for _ in range(2)]
    peek = call("peek", at=torch.tensor([2]))
    entries = {x[1]: {k: torch.from_numpy(v) for k, v in x[2].items()} for x in (append[0], peek)}
    docc.pytorch.export(Log(), None, "log", entries=entries)
    record("log", [*append, peek, ("copy",), *append, ("reset",), peek, append[1]])


class Varied(nn.Module):
    def forward(self, x):
        y = x.tanh() if x.shape[0] > 6 else x * 2
        return y[y > 0], x + torch.rand_like(x)


def varied():
    """Two paths, a size that depends on data, and random numbers."""
    shapes = ({0: Dim("rows", max=64)},)
    docc.pytorch.export(Varied(), (torch.randn(9),), "varied", dynamic_shapes=shapes)
    calls = [call(x=torch.randn(rows)) for rows in (9, 4)]
    record("varied", [*calls, ("seed", 7), *calls])


def quantised():
    """Rounded weights and calibrated steps, and then new floats for the library to round."""
    old, new = (nn.Sequential(nn.Linear(32, 24), nn.GELU(), nn.Linear(24, 4)) for _ in range(2))
    samples = [torch.randn(3, 32) for _ in range(4)]
    docc.pytorch.export(old, samples[0], "quantised", quantize="int8", calibration=samples)
    save_file(new.state_dict(), "quantised/floats.safetensors")
    once = call(input=samples[0])
    record("quantised", [once, ("file", "quantised/floats.safetensors"), once])


def language_model():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, vocab_size=64, eos_token_id=63, initializer_range=0.3
    )
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(64)}, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "w1 {{ messages[-1].content }}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)
    return transformers.LlamaForCausalLM(config), tokenizer


def generator():
    model, tokenizer = language_model()
    docc.pytorch.export_generator(model, "generator", 64, quantize="int4", tokenizer=tokenizer)
    feed = call(ids=torch.tensor([[1, 9, 25]]))
    steps = [feed, ("copy",), ("generate", [4, 5]), feed, ("reset",), ("generate", [1, 9])]
    record("generator", steps, Generator)


def main():
    for module in (docc.pytorch, docc.runtime):
        assert Path(module.__file__).is_relative_to(sys.argv[1]), f"{module} is not the release's"
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for step in (log, varied, quantised, generator):
        step()


if __name__ == "__main__":
    main()
