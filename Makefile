PYTHON ?= python3
PACKAGES = -e docc-core -e docc-target-openmp -e docc-torch

.PHONY: demo test bench

# Classify a photo with ResNet-18. PHOTO=path-or-URL picks another one.
demo: .venv/demo
	.venv/bin/python examples/resnet18.py $(if $(PHOTO),"$$PHOTO")

# TOX="-e lint" picks environments.
test: .venv/tox
	.venv/bin/tox run-parallel --parallel 2 --parallel-no-spinner $(TOX)

# Time docc beside its peers, in float32 and in lower precisions.
bench: .venv/bench
	.venv/bin/python benchmarks/compare.py
	.venv/bin/python benchmarks/precision.py

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/demo: $(wildcard docc-*/pyproject.toml) examples/requirements.txt | .venv/bin/pip
	.venv/bin/pip install $(PACKAGES) -r examples/requirements.txt
	touch $@

.venv/bench: .venv/demo benchmarks/requirements.txt
	.venv/bin/pip install -r benchmarks/requirements.txt
	touch $@

.venv/tox: | .venv/bin/pip
	.venv/bin/pip install -q tox
	touch $@
