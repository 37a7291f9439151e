PYTHON ?= python3
export DOCS_JOBS ?= 1
# uv leaves bytecode to the first import, and without it torch takes several times as long to start.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin
READY := .venv/.ready

# CUDA 13 needs compute capability 7.5 and driver 580, so a V100 or an older driver gets CUDA 12.6.
# To choose for yourself: make setup TORCH=cpu, cu126 or cu132.
TORCH ?= $(shell nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null | awk -F, \
	'/^[0-9]/ { cards++; if ($$1 + 0 < 7.5 || $$2 + 0 < 580) old++ } END { print (!cards ? "cpu" : old ? "cu126" : "cu132") }')
TORCH_VERSION = $(if $(filter cu126,$(TORCH)),2.14.*,2.16.0)
# Linux without a card still gets CUDA 12's compiler, for the tests. macOS has none.
EXTRAS = dev$(if $(filter Linux,$(shell uname)),$(CUDA_EXTRA))
CUDA_EXTRA = ,$(if $(filter cu13%,$(TORCH)),cuda13,cuda12)
QUARTO := $(CURDIR)/.venv/quarto
# conda-forge's Quarto looks for its HTML parser in the wrong place, and falls back to a slower one.
FAST_DOM = QUARTO_DENO_DOM=$(QUARTO)/lib/deno_dom.so
# nbdev installs Quarto with sudo if it finds none, so it always runs with one on its path.
WITH_QUARTO = $(if $(shell command -v quarto),,micromamba run -p $(QUARTO) env $(FAST_DOM))

.PHONY: demo test lab docs run-notebooks render export refit check-install setup

demo: $(READY)
	$(BIN)/strata-nb run

test: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lab: $(READY)
	$(BIN)/jupyter lab nbs/00_tour.ipynb

docs: run-notebooks
	$(MAKE) render

# Runs every notebook afresh. With DOCS_JOBS=2 two run at once, and each measures its speeds on half of the cores.
run-notebooks render: export PYTHONPATH = $(CURDIR)/nbs
run-notebooks: $(READY) $(if $(WITH_QUARTO),.venv/quarto)
	rm -rf _proc
	cp _quarto.yml nbs/options.yml
	$(BIN)/python -c 'import plotly.offline as p; print(p.get_plotlyjs())' > nbs/plotly.min.js
	$(WITH_QUARTO) $(BIN)/nbdev-proc-nbs --n-workers $(DOCS_JOBS)

# Quarto renders alone: nbdev's parallel way costs it several times as much for each page.
render: $(READY) $(if $(WITH_QUARTO),.venv/quarto)
	$(WITH_QUARTO) $(BIN)/nbdev-docs --n-workers 0
	@echo "The site is in _docs/index.html"

# After editing a notebook: format it, drop its outputs, and write its module.
export: $(READY)
	$(BIN)/ruff format
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

# After adding results to benchmarks/results: fit the constants of strata.predict, and show its held-out errors.
refit: $(READY)
	$(BIN)/python -c 'from pathlib import Path; from strata_nb.lab.fit import refit; print(refit(Path("benchmarks")))'

# Install the last commit as a user would, and try it. It downloads every requirement.
check-install:
	$(PYTHON) tests/check_install.py

setup:
	rm -f $(READY)
	$(MAKE) $(READY)

# uv knows where PyTorch keeps each build. Where only PyPI can be reached, its build does for a machine with no card.
INSTALL = $(BIN)/uv pip install -q --python $(BIN)/python
$(READY): settings.ini constraints.txt setup.py pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("Python 3.15 or later is needed: set PYTHON=...")'
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install -q uv; }
	$(INSTALL) --torch-backend $(TORCH) --reinstall-package torch 'torch==$(TORCH_VERSION)' || \
		{ test $(TORCH) = cpu && $(INSTALL) 'torch==$(TORCH_VERSION)'; }
	$(INSTALL) -c constraints.txt -e '.[$(EXTRAS)]'
	touch $@

.venv/quarto: | $(READY)
	@command -v micromamba >/dev/null || { echo "make docs needs quarto on the path, or micromamba to install it."; exit 1; }
	micromamba create -y -q -p $(CURDIR)/$@ -c conda-forge quarto
