"""Runs first in each process that test_old_rocr.py starts on the old ROCr.

Kernels are built by another process, from the newer prefix, so only binaries arrive in this one.
At exit it logs which of ROCm's libraries it had loaded.
"""

import atexit
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

from hsastream.backends.hsa.compiler import HiprtcCompiler

COMPILE = """
import pickle, sys
from hsastream.compiler.cache import compile_cached
pickle.dump(compile_cached(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
"""


def compile_elsewhere(compiler, source, options):
    env = dict(os.environ, ROCM_PATH=os.environ["NEW_ROCM_PATH"])
    env |= {"LD_PRELOAD": env["NEW_LD_PRELOAD"], "PYTHONPATH": ""}
    request = pickle.dumps((compiler, source, options))
    command = [sys.executable, "-c", COMPILE]
    result = subprocess.run(command, input=request, env=env, capture_output=True, timeout=100)
    assert result.returncode == 0, result.stderr.decode()
    return pickle.loads(result.stdout)


def identity(compiler):
    return repr((os.environ["NEW_ROCM_PATH"], sorted(vars(compiler).items())))


@atexit.register
def log_libraries():
    maps = Path("/proc/self/maps").read_text()
    with Path(os.environ["ROCM_LIBRARY_LOG"]).open("a") as log:
        log.writelines(set(re.findall(r"/.*/lib(?:hsa-runtime|hiprtc|amdhip).*\n", maps)))


HiprtcCompiler.compile = compile_elsewhere
HiprtcCompiler.identity = property(identity)
