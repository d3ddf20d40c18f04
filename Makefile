PYTHON ?= python3
TORCH ?= torch==2.13.0
WORKERS ?= 2

# `make run` has a small environment of its own, so that it never downloads a framework.
CORE := build/core-venv
DEV := .venv
LOCK := constraints-dev.txt

# Older releases of transformers, each pinned in .ci/transformers.
TRANSFORMERS ?= 4.57 5.16
# The oldest release that the `triton` extra allows.
OLDEST_TRITON := 3.6.0
# Only x86-64 emulates the first two. The slowest comes first, for `make --jobs`.
PLATFORMS ?= $(if $(filter x86_64,$(shell uname -m)),aarch64 windows) oldest intel-mac

# For `make gpu-check`, which runs every stage unless STAGES names some.
RESULTS ?= build/gpu-check
WHEELS ?= build/gpu-wheels
GPU_PYTHON ?= 3.12
GPU_PACKAGES ?= platformdirs filelock msgspec ml_dtypes safetensors tabulate tqdm beautifulsoup4 \
	soupsieve wgpu cffi pycparser rendercanvas

.PHONY: run test test-toolchains test-transformers test-triton test-platforms
.PHONY: lint-ci lint docs lock bench gpu-wheels gpu-check

run: $(CORE)/.installed
	$(CORE)/bin/anyattn run --check

# With several workers, OpenMP threads that spin would take the cores from each other. Without
# cached bytecode, each of the many processes that tests start would compile its imports again.
# xdist would leave the files with the fewest tests for last, and some of those take a minute.
PYTEST = OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(DEV)/bin/pytest --numprocesses $(WORKERS)

test: lint docs
	$(PYTEST) --dist loadfile --no-loadscope-reorder -m 'not toolchain'

test-toolchains: $(DEV)/.installed
	$(PYTEST) --dist loadfile -m toolchain

# The plugins of the newest release's dependencies would look for their modules in the older ones.
test-transformers: $(TRANSFORMERS:%=build/transformers-%/.installed)
	set -e; for release in $(TRANSFORMERS); do \
		PYTHONPATH=build/transformers-$$release:src TRANSFORMERS_RELEASE=$$release \
		PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= \
		$(DEV)/bin/pytest tests/integrations/test_transformers_releases.py \
			tests/integrations/test_transformers_graphs.py -k 'releases or static_cache or one_linear_graph'; \
	done

test-triton: build/triton-$(OLDEST_TRITON)/.installed
	PYTHONPATH=$(<D):src $(PYTEST) -k 'triton and not every_derivative' \
		tests/conformance/test_every_*.py tests/backends/triton/test_kernels.py

test-platforms: $(PLATFORMS:%=test-on-%) lint-ci

test-on-%: $(DEV)/.installed
	.ci/platforms/run $*

lint-ci: build/linters/bin/actionlint
	$< -shellcheck $(CURDIR)/$(<D)/shellcheck .github/workflows/*.yml
	$(<D)/shellcheck .ci/run .ci/platforms/run

build/linters/bin/actionlint:
	micromamba create --yes --prefix $(CURDIR)/build/linters --channel conda-forge actionlint shellcheck > /dev/null

lint: $(DEV)/.installed
	$(DEV)/bin/ruff check
	$(DEV)/bin/ruff format --check
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

# A link to a missing page or heading fails the build.
docs: $(DEV)/.installed
	$(DEV)/bin/zensical build --clean --strict

# It keeps every pin that still fits, unless LOCK_FLAGS=--upgrade. Each build of PyTorch names its
# own Triton and CUDA packages, so those are left to it.
lock:
	mkdir -p build && cp $(LOCK) build/lock.txt
	echo '$(TORCH)' | $(DEV)/bin/uv pip compile pyproject.toml --extra dev --constraints - \
		--universal --python-version 3.10 --no-header --no-annotate --quiet $(LOCK_FLAGS) \
		--output-file build/lock.txt
	{ echo '# Written by `make lock`.'; grep -vE '^(torch=|triton=|cuda-|nvidia-)' build/lock.txt; } > $(LOCK)

bench: $(DEV)/.installed
	$(DEV)/bin/anyattn bench --suite models --peers

# A GPU machine often has no network. Run `make gpu-wheels` elsewhere first, and bring the folder.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version $(GPU_PYTHON) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--constraint $(LOCK) --dest $(WHEELS) $(GPU_PACKAGES)

# For a machine whose Python has PyTorch, Triton, llvmlite, pytest-xdist and Hypothesis.
gpu-check:
	$(if $(wildcard $(WHEELS)/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps \
		--upgrade --target build/gpu-site $(WHEELS)/*.whl)
	PYTHONPATH=src:tests:$$PYTHONPATH:build/gpu-site $(PYTHON) -m gpu_check --out $(RESULTS) \
		$(if $(REHEARSE),--rehearse) $(STAGES)

# An interrupted pip can leave a package that looks installed and is not, so the marker makes the
# next attempt start from an empty environment.
define start_install
	rm -f $@
	if [ -e $(@D)/.installing ]; then rm -rf $(@D)/*; fi
	mkdir -p $(@D) && touch $(@D)/.installing
	[ -x $(@D)/bin/python ] && [ -x $(@D)/bin/pip ] || $(PYTHON) -m venv $(@D)
endef
finish_install = touch $(@D)/.installing && mv $(@D)/.installing $@

$(CORE)/.installed: pyproject.toml
	$(start_install)
	$(@D)/bin/pip install --quiet --editable .
	$(finish_install)

# The folder comes before the development environment, which supplies PyTorch, NumPy and pytest.
build/transformers-%/.installed: .ci/transformers/%.txt | $(DEV)/.installed
	rm -rf $(@D)
	$(DEV)/bin/uv pip install --quiet --python $(DEV) --target $(@D) --no-deps --requirements $<
	touch $@

build/triton-%/.installed: | $(DEV)/.installed
	rm -rf $(@D)
	$(DEV)/bin/uv pip install --quiet --python $(DEV) --target $(@D) --no-deps triton==$*
	touch $@

# PyTorch comes first: the extras' open range would take its newest release.
$(DEV)/.installed: pyproject.toml $(LOCK)
	$(start_install)
	$(@D)/bin/pip install --quiet --constraint $(LOCK) '$(TORCH)' uv
	$(@D)/bin/uv pip install --quiet --python $(@D) --constraint $(LOCK) --editable '.[dev]'
	$(finish_install)
