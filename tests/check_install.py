"""`python -m tests.check_install PYTHON NEWEST`: each way to install gives a demo that runs."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPTS = Path("an environment", "bin")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def check(python, sources, folder):
    scripts = folder / SCRIPTS
    folder.mkdir()
    run(python, "-m", "venv", scripts.parent, cwd=folder)
    pip = [scripts / "python", "-m", "pip"]
    for source in sources:
        run(*pip, "uninstall", "-y", "hsastream", cwd=folder)
        run(*pip, "install", "--no-compile", source, cwd=folder)
        with tempfile.TemporaryDirectory() as cache:  # so that the headers are needed
            demo = [scripts / "hsastream", "demo", "--device=cpu", "--tiles=4"]
            output = run("env", f"HSASTREAM_CACHE_DIR={cache}", *demo, cwd=folder)
        assert "matches NumPy" in output, output
        print(f"{run(python, '-V', cwd=folder).strip()}: {Path(source).name} runs the demo")


def main(usual, newest):
    """The wheel is built from the sdist by the usual Python, so only the newest builds it again."""
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder = Path(name)
        run(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT, cwd=folder)
        sdist, wheel = (next(folder.glob(f"dist/*{suffix}")) for suffix in (".tar.gz", ".whl"))
        sources = [wheel, f"git+{ROOT.as_uri()}"], [wheel, sdist]
        list(pool.map(check, (usual, newest), sources, (folder / "usual", folder / "newest")))
        selftest = [folder / "usual" / SCRIPTS / "hsastream", "selftest", "--device=cpu"]
        cache = f"HSASTREAM_CACHE_DIR={folder / 'cache'}"
        print(run("env", cache, *selftest, "--load=0", "--timeout=100", cwd=folder))


if __name__ == "__main__":
    main(*map(os.path.abspath, sys.argv[1:]))  # which, unlike resolving, keeps links
