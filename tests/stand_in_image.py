"""A stand-in for the official Python image, made of this machine's own files, so that no test needs a registry.

It holds this Python, a shell and the few programs that the Dockerfile runs, and of the installed packages only those
that pyproject.toml asks for. `python tests/stand_in_image.py` prints its name, which is what BRIGAND_BASE takes.
"""

import hashlib
import io
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROGRAMS = ("sh", "install", "useradd", "cat", "id", "ls")
PYTHON = Path(sys.executable).resolve()
SITE = "/opt/packages"
SETTINGS = {
    "PATH": f"{SITE}/bin:/bin",
    "PYTHONUSERBASE": SITE,
    "PIP_USER": "1",
    "PIP_NO_INDEX": "1",
    # Pip reads this one backwards: 0 builds with the setuptools that is there.
    "PIP_NO_BUILD_ISOLATION": "0",
    "PIP_BREAK_SYSTEM_PACKAGES": "1",
    "PIP_ROOT_USER_ACTION": "ignore",
    "LANG": "C.UTF-8",
}
TEXTS = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\n",
    "etc/group": "root:x:0:\n",
    "etc/login.defs": "USERGROUPS_ENAB yes\nUID_MAX 60000\n",
}


def stand_in_image():
    """Its name. It is made again only if this file, Python or a package has changed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = _with_dependencies(["pip", *project["build-system"]["requires"], *project["project"]["dependencies"]])
    recipe = Path(__file__).read_text(), sys.version, sorted((name, found.version) for name, found in packages.items())
    name = f"brigand-stand-in:{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    if subprocess.run(["docker", "image", "inspect", name], capture_output=True).returncode:
        changes = [f"--change=ENV {key}={value}" for key, value in SETTINGS.items()]
        command = ["docker", "import", *changes, "-", name]
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as engine,
            tarfile.open(fileobj=engine.stdin, mode="w|", dereference=True) as archive,
        ):
            _fill(archive, packages.values())
        assert engine.returncode == 0
    return name


def _with_dependencies(requirements):
    found, wanted = {}, list(map(Requirement, requirements))
    while wanted:
        package = metadata.distribution(wanted.pop().name)
        if package.name not in found:
            found[package.name] = package
            needs = map(Requirement, package.requires or ())
            wanted += [need for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


def _fill(archive, packages):
    standard = Path(sysconfig.get_path("stdlib"))
    unwanted = {"site-packages", "test", "idlelib", standard.joinpath(sysconfig.get_config_var("LIBPL")).name}
    files = {str(path): path for path in standard.rglob("*") if path.relative_to(standard).parts[0] not in unwanted}
    files |= {f"/bin/{name}": Path(shutil.which(name)) for name in PROGRAMS} | {str(PYTHON): PYTHON}
    site = sysconfig.get_path("purelib", "posix_user", {"userbase": SITE})
    for package in packages:
        kept = (file for file in package.files if not {"..", "tests"} & set(file.parts))
        files |= {f"{site}/{file}": Path(file.locate()) for file in kept}
    binaries = [path for name, path in files.items() if path.suffix == ".so" or name.startswith("/bin/")]
    linked = subprocess.run(["ldd", PYTHON, *binaries], capture_output=True, text=True).stdout
    files |= {name: Path(name) for name in re.findall(r"(/\S+) \(0x", linked) if "site-packages" not in name}
    for name, path in files.items():
        if path.is_file() and ".opt-" not in name:
            archive.add(path, name)
    for name, text in TEXTS.items():
        archive.addfile(_entry(name, size=len(text)), io.BytesIO(text.encode()))
    archive.addfile(_entry("tmp", type=tarfile.DIRTYPE, mode=0o1777))
    archive.addfile(_entry("home", type=tarfile.DIRTYPE, mode=0o755))
    archive.addfile(_entry("bin/python", type=tarfile.SYMTYPE, linkname=str(PYTHON)))


def _entry(name, **attributes):
    entry = tarfile.TarInfo(name)
    for key, value in attributes.items():
        setattr(entry, key, value)
    return entry


if __name__ == "__main__":
    print(stand_in_image())
