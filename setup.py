"""The extension modules, which pyproject.toml cannot declare."""

import runpy
from pathlib import Path

from setuptools import setup

parts = sorted(api.parent.name for api in Path("hsastream/native").glob("*/api.h"))
setup(
    cffi_modules=[f"hsastream/native/build.py:{part}" for part in parts],
    ext_modules=[runpy.run_path("hsastream/native/build.py")["launch"]()],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},  # one wheel for every later Python
)
