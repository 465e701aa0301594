"""Installs the fake once a program has imported the `cuda` backend, and imports nothing before."""

import sys
from contextlib import ExitStack
from importlib.machinery import PathFinder, SourceFileLoader


class Loader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        from tests.fake_cuda.launcher import install

        install(ExitStack())


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "hsastream.backends.cuda":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = Loader(name, spec.origin)
        return spec


class Finders(list):
    def insert(self, index, finder):
        """Ours stays first. pytest's would load the package, which is a plugin of its."""
        super().insert(index or 1, finder)


sys.meta_path = Finders([Finder, *sys.meta_path])
