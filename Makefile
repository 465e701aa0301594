PYTHON ?= python3
BIN    := .venv/bin
ROCM   := .rocm
NEWEST := build/newest-python
TOOLS  := build/wheel-tools
DEVICE ?= cpu
CONDA  ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
# Environments share a cache of packages, so one is made at a time. `-q` would hide errors.
CREATE  = flock Makefile "$(or $(CONDA),$(error this needs micromamba, mamba or conda on the PATH))" \
          > /dev/null create -y --override-channels -c conda-forge -p
NATIVE := $(wildcard hsastream/native/*/*.[ch])
OLD_C  := hsastream/native/old_glibc.h
C_CODE  = $(NATIVE) $(OLD_C) $(shell find hsastream/backends hsastream/compiler tests benchmarks -name '*.[ch]' -o -name '*.hpp')
EXTRA   = import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
          print(*project["optional-dependencies"][sys.argv[1]], sep="\n")

# A real AMD GPU if there is one, else the virtual GPU once `make rocm` has run.
RIG = $(if $(wildcard /dev/kfd),,$(if $(wildcard $(ROCM)/lib),$(BIN)/python -m tests.vgpu --))

# Hundreds of tests start a Python, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-hsa test test-runtimes stress sanitize wheel check-install lint docs interop rocm \
        newest-python clean

demo: .venv/installed
	$(BIN)/hsastream demo

demo-hsa: .venv/installed rocm
	$(BIN)/python -m tests.vgpu --rocm $(ROCM) -- $(BIN)/hsastream demo --device hsa --tiles 16 --size 128

test: .venv/test.installed
	$(RIG) $(BIN)/python -m pytest -n auto --dist worksteal -p tests.ledger --write-passed=build/passed.txt $(ARGS)

test-runtimes: .venv/test.installed rocm
	$(BIN)/python -m tests.runtimes debian $(ARGS)
	$(BIN)/python -m tests.runtimes 1.21 $(ARGS)

stress: .venv/test.installed
	$(RIG) $(BIN)/python -m tests.stress --device $(DEVICE)
	$(RIG) $(BIN)/python -m tests.stress --device $(DEVICE) --one-core

sanitize: .venv/test.installed rocm
	$(BIN)/python -m tests.sanitize thread $(ARGS)
	$(BIN)/python -m tests.sanitize address $(ARGS)

# `build` makes the sdist, and the wheel from that. The old clock_gettime is in librt.
wheel: $(TOOLS)/installed
	rm -rf dist
	export PATH="$(CURDIR)/$(TOOLS)/bin:$$PATH" CC=x86_64-conda-linux-gnu-gcc && \
	CPPFLAGS="-g0 -include $(OLD_C)" LDSHARED="$$CC -shared" LDFLAGS="-lrt -flto-partition=one" \
	python -m build > build/wheel.log 2>&1 || { tail -40 build/wheel.log; exit 1; }; \
	auditwheel repair --plat manylinux_2_12_x86_64 --wheel-dir dist dist/*-linux_x86_64.whl
	rm dist/*-linux_x86_64.whl
	$(TOOLS)/bin/abi3audit --strict dist/*.whl

check-install: .venv/installed wheel rocm newest-python
	$(BIN)/python -m tests.check_install $(BIN)/python $(NEWEST)/bin/python

interop: .venv/interop.installed

docs: .venv/installed
	$(BIN)/python docs/make_api.py

lint: .venv/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(C_CODE)
	$(BIN)/python hsastream/native/build.py

rocm: $(ROCM)/lib/libamdhip64.so

$(ROCM)/lib/libamdhip64.so:
	@test "$$(uname -m)" = x86_64 || { echo "conda-forge has ROCm for x86-64 only"; exit 1; }
	$(CREATE) "$(CURDIR)/$(ROCM)" rocr-runtime=6.3.3 hip-runtime-amd=6.3.3

# The oldest glibc that conda-forge has, and the headers of the oldest Python that we support.
# Its compiler would write this folder into each extension, as a place to look for libraries.
$(TOOLS)/installed: pyproject.toml
	@test "$$(uname -m)" = x86_64 || { echo "the wheel is for x86-64 only"; exit 1; }
	rm -rf $(TOOLS)
	$(CREATE) "$(CURDIR)/$(TOOLS)" gcc_impl_linux-64 sysroot_linux-64=2.12 python=3.11 pip
	sed -i 's/%{!static:-rpath [^}]*}//' $(TOOLS)/lib/gcc/*/*/specs
	$(TOOLS)/bin/python -c '$(EXTRA)' wheel < pyproject.toml > $(TOOLS)/wheel.txt
	$(TOOLS)/bin/python -m pip install -q --disable-pip-version-check --no-compile -r $(TOOLS)/wheel.txt
	@touch $@

newest-python: $(NEWEST)/bin/python

$(NEWEST)/bin/python:
	$(CREATE) "$(CURDIR)/$(NEWEST)" python

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install -q --disable-pip-version-check -e .
	@touch $@

# Installing `.[extra]` would build the extensions again.
.venv/%.installed: .venv/installed
	$(BIN)/python -c '$(EXTRA)' $* < pyproject.toml > .venv/$*.txt
	$(BIN)/python -m pip install -q --disable-pip-version-check --no-compile -r .venv/$*.txt
	@touch $@

clean:
	rm -rf .venv build dist hsastream/native/*.so
