PYTHON ?= python3
BIN    := .venv/bin
ROCM   := .rocm
CONDA  ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
NATIVE := $(wildcard hsastream/native/*/*.[ch])
C_CODE  = $(NATIVE) $(shell find hsastream/backends tests benchmarks -name '*.[ch]' -o -name '*.hpp')

# A real AMD GPU if there is one, else the virtual GPU once `make rocm` has run.
RIG = $(if $(wildcard /dev/kfd),,$(if $(wildcard $(ROCM)/lib),$(BIN)/python -m tests.vgpu --))

.PHONY: demo demo-hsa test lint rocm clean

demo: .venv/installed
	$(BIN)/hsastream demo

demo-hsa: .venv/installed rocm
	$(BIN)/python -m tests.vgpu --rocm $(ROCM) -- $(BIN)/hsastream demo --device hsa --tiles 16 --size 128

test: .venv/test.installed
	$(RIG) $(BIN)/python -m pytest $(ARGS)

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(C_CODE)
	$(BIN)/python hsastream/native/build.py

rocm: $(ROCM)/lib/libamdhip64.so

$(ROCM)/lib/libamdhip64.so:
	@test "$$(uname -m)" = x86_64 || { echo "conda-forge has ROCm for x86-64 only"; exit 1; }
	@test -n "$(CONDA)" || { echo "make rocm needs micromamba, mamba or conda on the PATH"; exit 1; }
	"$(CONDA)" create -y -q -p "$(CURDIR)/$(ROCM)" --override-channels -c conda-forge \
		rocr-runtime=6.3.3 hip-runtime-amd=6.3.3

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e .
	@touch $@

.venv/%.installed: .venv/installed
	$(BIN)/python -m pip install -q --disable-pip-version-check -e '.[$*]'
	@touch $@

clean:
	rm -rf .venv build dist hsastream/native/*.so
