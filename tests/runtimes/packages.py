"""Unpacks newer releases of ROCr into a folder, and changes nothing else on the machine."""

import platform
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _debian_archive() -> str:
    """Wherever this machine gets its own release of Debian from."""
    release = platform.freedesktop_os_release()
    if release["ID"] == "debian":
        query = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
        query += [f"Release: {release.get('VERSION_CODENAME')}", "Component: main"]
        if archives := subprocess.check_output(query, text=True).split():
            return archives[0]
    sys.exit("this needs a Debian machine whose apt sources list its release's main component")


def unpack_debian(folder: Path, suite: str, package: str) -> str:
    """With all that it depends on, down to libc. Returns the package's version."""
    with tempfile.TemporaryDirectory() as scratch:
        state = Path(scratch)
        for name in ("lists/partial", "archives/partial", "empty"):
            (state / name).mkdir(parents=True)
        source = f"deb [signed-by={KEYRING}] {_debian_archive()} {suite} main\n"
        (state / "sources.list").write_text(source)
        (state / "status").touch()
        (state / "apt.conf").write_text(f"""
            Dir::Etc {{ SourceList "{state}/sources.list"; SourceParts "{state}/empty"; }};
            Dir::State "{state}";
            Dir::State {{ Lists "{state}/lists"; Status "{state}/status"; }};
            Dir::Cache "{state}";
            Dir::Cache::Archives "{state}/archives";
            Debug::NoLocking "true";
            #clear APT::Update::Pre-Invoke;
            #clear APT::Update::Post-Invoke;
            #clear APT::Update::Post-Invoke-Success;
        """)
        state.chmod(0o755)  # under root, apt downloads as another user
        apt = ["apt-get", "-qq", "-c", state / "apt.conf"]
        subprocess.run([*apt, "update", "--error-on=any"], check=True)
        download = ["install", "--download-only", "--no-install-recommends", package]
        subprocess.run([*apt, *download], check=True)
        for archive in (state / "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
        (archive,) = (state / "archives").glob(f"{package}_*.deb")
        return subprocess.check_output(
            ["dpkg-deb", "--field", archive, "Version"], text=True
        ).strip()


def unpack_wheel(folder: Path, requirement: str, sha256: str) -> str:
    """None of its Python is installed or run."""
    with tempfile.TemporaryDirectory() as scratch:
        pinned = Path(scratch, "requirements.txt")
        pinned.write_text(f"{requirement} --hash=sha256:{sha256}\n")
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*pip, "-r", pinned, "-d", scratch], check=True)
        (wheel,) = Path(scratch).glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    return requirement
