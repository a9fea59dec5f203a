"""Packs a Windows build as a wheel, and prints its path.

usage: wheel.py BUILD LICENSES FOLDER

meson-python, which makes the Linux wheel, treats a wheel's libraries as those of the system that it runs on.
"""

import base64
import hashlib
import json
import sys
import zipfile
from pathlib import Path
from typing import Any

import tomllib

ROOT = Path(__file__).resolve().parents[2]
TAG = "py3-none-win_amd64"

# The import libraries are in the short form, which Microsoft's linker and GNU's both read.
BUILT = {
    "attnd.exe": "daemon/attnd.exe",
    "attnctl.exe": "client/attnctl/attnctl.exe",
    "libattnd.dll": "client/libattnd.dll",
    "libattnd-direct.dll": "client/direct/libattnd-direct.dll",
    "attnd.lib": "client/libattnd.dll.a",
    "attnd-direct.lib": "client/direct/libattnd-direct.dll.a",
}
HEADERS = ("client/attnd.h", "client/direct/attnd_direct.h", "proto/op/attnd_op.h")


def package_files(build: Path) -> dict[str, Path]:
    source = ROOT / "client/python"
    files = {
        path.relative_to(source).as_posix(): path
        for path in sorted((source / "attnd").rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    files |= {f"attnd/native/{name}": build / path for name, path in BUILT.items()}
    return files | {f"attnd/native/{Path(header).name}": ROOT / header for header in HEADERS}


def license_files(libraries: Path) -> dict[str, Path]:
    return {"LICENSE": ROOT / "LICENSE"} | {path.name: path for path in sorted(libraries.iterdir())}


def lines(*items: str) -> bytes:
    return "".join(f"{item}\n" for item in items).encode()


def metadata(project: dict[str, Any], version: str) -> bytes:
    extras = project["optional-dependencies"]
    return lines(
        "Metadata-Version: 2.1",
        f"Name: {project['name']}",
        f"Version: {version}",
        f"Summary: {project['description']}",
        f"License: {project['license']}",
        f"Requires-Python: {project['requires-python']}",
        *(f"Classifier: {classifier}" for classifier in project["classifiers"]),
        *(f"Requires-Dist: {need}" for need in project["dependencies"]),
        *(f"Provides-Extra: {extra}" for extra in extras),
        *(f'Requires-Dist: {need}; extra == "{extra}"' for extra in extras for need in extras[extra]),
    )


def record_line(name: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(data)}"


def main() -> None:
    build, licenses, folder = map(Path, sys.argv[1:])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    version = json.loads((build / "meson-info/intro-projectinfo.json").read_text())["version"]
    stem = f"{project['name']}-{version}"
    info = f"{stem}.dist-info"

    files = package_files(build)
    files |= {f"{info}/licenses/{name}": path for name, path in license_files(licenses).items()}
    contents = {name: path.read_bytes() for name, path in files.items()}
    contents[f"{info}/METADATA"] = metadata(project, version)
    contents[f"{info}/WHEEL"] = lines(
        "Wheel-Version: 1.0", "Generator: attnd", "Root-Is-Purelib: false", f"Tag: {TAG}"
    )
    contents[f"{info}/entry_points.txt"] = lines(
        "[console_scripts]", *(f"{name} = {target}" for name, target in project["scripts"].items())
    )
    contents[f"{info}/RECORD"] = lines(*(record_line(*item) for item in contents.items()), f"{info}/RECORD,,")

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{stem}-{TAG}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in contents.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    print(path)


if __name__ == "__main__":
    main()
