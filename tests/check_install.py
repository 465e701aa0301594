"""`python -m tests.check_install PYTHON...`: each way to install gives a demo that runs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def main(pythons):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT, cwd=folder)
        sdist, wheel = (next(folder.glob(f"dist/*{suffix}")) for suffix in (".tar.gz", ".whl"))
        for number, python in enumerate(pythons):
            scripts = folder / f"environment {number}" / "bin"
            run(python, "-m", "venv", scripts.parent, cwd=folder)
            pip = [scripts / "python", "-m", "pip"]
            for source in (wheel, sdist, f"git+{ROOT.as_uri()}"):
                run(*pip, "uninstall", "-y", "hsastream", cwd=folder)
                run(*pip, "install", source, cwd=folder)
                with tempfile.TemporaryDirectory() as cache:  # so that the headers are needed
                    demo = [scripts / "hsastream", "demo", "--device=cpu", "--tiles=4"]
                    output = run("env", f"HSASTREAM_CACHE_DIR={cache}", *demo, cwd=folder)
                assert "matches NumPy" in output, output
                print(f"{run(python, '-V', cwd=folder).strip()}: {Path(source).name} runs the demo")


if __name__ == "__main__":
    main([os.path.abspath(python) for python in sys.argv[1:]])  # noqa: PTH100 (links stay)
