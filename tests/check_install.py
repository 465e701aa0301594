"""`python -m tests.check_install PYTHON NEWEST`: each way to install gives a demo that runs.

It takes the sdist and the wheel that `make wheel` left in `dist/`.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from elftools.elf.elffile import ELFFile

from tests import vgpu

ROOT = Path(__file__).parents[1]
GLIBC = {"libc.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "ld-linux-x86-64.so.2"}
TOOLS = ("cc", "c++", "gcc", "g++", "clang", "clang++", "hipcc", "nvcc", "as", "ld", "c++filt")
ADVICE = ("apt install g++", "dnf install gcc-c++", "conda install -c conda-forge cxx-compiler")
JIT = """
import numpy as np, hsastream as hs
try:
    hs.jit("__global__ void one(float* x) { *x = 1; }")["one"](np.zeros(1, "f"), grid=1, block=1)
except hs.CompileError as error:
    raise SystemExit(error)
"""


class Environment:
    """A virtual environment, whose commands run outside the checkout."""

    def __init__(self, python, folder):
        self.folder, self.scripts = folder, folder / "an environment" / "bin"
        folder.mkdir()
        self.run(python, "-m", "venv", self.scripts.parent)

    def run(self, *command, variables=os.environ, status=0):
        ours = ("PYTHONPATH", "HSASTREAM_")
        kept = {name: value for name, value in variables.items() if not name.startswith(ours)}
        with tempfile.TemporaryDirectory() as cache:  # so that each command has to compile
            result = subprocess.run(
                [self.scripts / command[0], *command[1:]],
                cwd=self.folder,
                env=kept | {"HSASTREAM_CACHE_DIR": cache},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        if result.returncode != status:
            sys.exit(f"{command} gave {result.returncode}, not {status}:\n{result.stdout}")
        return result.stdout

    def install(self, *arguments, variables=os.environ):
        pip = "python", "-m", "pip"
        self.run(*pip, "uninstall", "-y", "hsastream")
        self.run(*pip, "install", "--no-compile", *arguments, variables=variables)
        where = self.run("python", "-c", "import hsastream as hs; print(hs.__file__)")
        assert Path(where.strip()).is_relative_to(self.scripts.parent), where

    def without_compilers(self, variables):
        """These variables, but with only its own scripts on the PATH, and no compiler named."""
        bare = {name: value for name, value in variables.items() if name not in ("CC", "CXX")}
        bare["PATH"] = str(self.scripts)
        assert [tool for tool in TOOLS if shutil.which(tool, path=bare["PATH"])] == []
        seen = self.run("python", "-c", "import os; print(*os.environ)", variables=bare).split()
        assert "PATH" in seen and "CC" not in seen and "CXX" not in seen
        return bare

    def demo(self, device, what, variables=os.environ):
        arguments = f"--device={device}", "--tiles=4", "--size=128"
        output = self.run("hsastream", "demo", *arguments, variables=variables)
        assert re.search(rf"(?ms)^device +{device}:0 .*^check +matches NumPy$", output), output
        print(f"{self.run('python', '-V').strip()}: the demo runs on {device} from {what}")


def check_contents(wheel):
    """It has every file of the package, and extensions that need only glibc."""
    assert re.search(r"-cp311-abi3-.*manylinux_2_12_x86_64", wheel.name), wheel.name
    listing = subprocess.check_output(["git", "ls-files", "hsastream"], cwd=ROOT, text=True)
    parts = ("core", "cpu", "cuda", "hsa", "launch")
    extensions = {f"hsastream/native/_{part}.abi3.so" for part in parts}
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        assert not (missing := set(listing.splitlines()) - names), missing
        assert {name for name in names if re.search(r"\.so\b|\.libs/.", name)} == extensions
        for name in extensions:
            elf = ELFFile(io.BytesIO(archive.read(name)))
            tags = list(elf.get_section_by_name(".dynamic").iter_tags())
            assert {tag.needed for tag in tags if tag["d_tag"] == "DT_NEEDED"} <= GLIBC, name
            assert not {tag["d_tag"] for tag in tags} & {"DT_RPATH", "DT_RUNPATH"}, name
            # The slow one: see old_glibc.h.
            assert not elf.get_section_by_name(".dynsym").get_symbol_by_name("memcpy"), name


def check_without_compilers(environment, wheel):
    bare = environment.without_compilers(os.environ)
    environment.install("--only-binary", ":all:", wheel, variables=bare)
    # The virtual GPU stands in for hardware, so it is built here, with our own compiler.
    on_gpu = environment.without_compilers(vgpu.environment())
    environment.demo("hsa", f"{wheel.name}, with no compiler", on_gpu)

    no_gpu = bare | {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}
    for status, *command in [
        (2, "hsastream", "demo", "--device=cpu", "--tiles=4"),
        (2, "hsastream", "demo", "--tiles=4"),
        (0, "hsastream", "devices"),
        (1, "hsastream", "selftest", "--device=cpu"),
        (1, "python", "-c", JIT),
    ]:
        output = environment.run(*command, variables=no_gpu, status=status)
        assert [output.count(each) for each in ADVICE] == [1] * len(ADVICE), output
        assert "Traceback" not in output, output
    print(f"With no compiler, cpu says: {output.strip()}")


def check_usual(python, folder, wheel):
    environment = Environment(python, folder)
    check_without_compilers(environment, wheel)
    print(environment.run("hsastream", "selftest", "--device=cpu", "--load=0", "--timeout=100"))
    environment.install(f"git+{ROOT.as_uri()}")
    environment.demo("cpu", "the git URL")


def check_newest(python, folder, *files):
    environment = Environment(python, folder)
    for file in files:
        environment.install(file)
        environment.demo("cpu", file.name)


def main(usual, newest):
    [sdist], [wheel] = (ROOT.glob(f"dist/*{suffix}") for suffix in (".tar.gz", ".whl"))
    check_contents(wheel)
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder = Path(name)
        first = pool.submit(check_usual, usual, folder / "usual", wheel)
        check_newest(newest, folder / "newest", wheel, sdist)
        first.result()


if __name__ == "__main__":
    main(*map(os.path.abspath, sys.argv[1:]))  # which, unlike resolving, keeps links
