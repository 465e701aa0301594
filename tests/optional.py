"""Packages that a developer may lack, and that CI must have."""

import importlib
import os

import pytest


def needs(name):
    load = importlib.import_module if os.environ.get("CI") == "true" else pytest.importorskip
    return load(name)
