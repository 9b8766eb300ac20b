"""The ways to change a model's weights that take more than one line. Events call these."""

import os
import tempfile

import numpy as np
import safetensors.torch
import torch
from torch import nn

CHANGE = 0.25


def replace(model, name, value):
    owner, _, attribute = name.rpartition(".")
    owner = model.get_submodule(owner)
    is_parameter = isinstance(getattr(owner, attribute), nn.Parameter)
    setattr(owner, attribute, nn.Parameter(value) if is_parameter else value)


def step(model, name, index, optimiser, **options):
    """Only the elements at `index` have a gradient, as for one row of an embedding."""
    parameter = model.get_parameter(name)
    parameter.grad = torch.zeros_like(parameter)
    parameter.grad[index] = -1
    getattr(torch.optim, optimiser)([parameter], lr=CHANGE, **options).step()
    parameter.grad = None


def edited_state(model, name, index):
    state = {key: value.clone() for key, value in model.state_dict().items()}
    state[name][index] += CHANGE
    return state


def flatten(model):
    """Makes each parameter a view of the vector that it gives."""
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector, model.parameters())
    return vector


def move_to_numpy(model, name):
    array = model.state_dict()[name].clone().numpy().copy()
    replace(model, name, torch.from_numpy(array))
    return array


def move_to_shared_file(model, name):
    """Gives a second mapping of the file, at another address."""
    old = model.state_dict()[name]
    with tempfile.NamedTemporaryFile() as file:
        mapped = torch.from_file(file.name, shared=True, size=old.numel()).view(old.shape)
        replace(model, name, mapped.copy_(old))
        return np.memmap(file.name, np.float32, "r+", shape=(old.numel(),)).reshape(old.shape)


def map_checkpoint(model):
    """Leaves the weights in a private mapping of a file."""
    with tempfile.NamedTemporaryFile() as file:
        torch.save({key: x.clone() for key, x in model.state_dict().items()}, file.name)
        model.load_state_dict(torch.load(file.name, mmap=True), assign=True)


def map_safetensors(model):
    """As `from_pretrained` does."""
    with tempfile.NamedTemporaryFile() as file:
        safetensors.torch.save_file(
            {k: x.clone() for k, x in model.state_dict().items()}, file.name
        )
        model.load_state_dict(safetensors.torch.load_file(file.name), assign=True)


def edit_in_child(tensor, index):
    """The parent sees this only if the tensor's memory is shared."""
    if not (child := os.fork()):
        try:
            tensor.detach().numpy()[index] += CHANGE
        finally:
            os._exit(0)
    os.waitpid(child, 0)
