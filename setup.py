"""cffi's extension modules, which pyproject.toml cannot declare."""

from pathlib import Path

from setuptools import setup

parts = sorted(api.parent.name for api in Path("hsastream/native").glob("*/api.h"))
setup(
    cffi_modules=[f"hsastream/native/build.py:{part}" for part in parts],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},  # one wheel for every later Python
)
