"""`python -m attnd comfyui`: puts the node in a ComfyUI folder, or removes it.

The node is one file. Its first line is a digest of the rest, which tells it from a file of the user's."""

from __future__ import annotations

import hashlib
import os
import sys
from pathlib import Path

from ._error import InvalidError

_NAME = "attnd_node.py"
_PACKAGE = Path(__file__).absolute().parent


def _node_in(folder: str) -> Path:
    """`folder` is ComfyUI's, the portable layout's that holds it, or custom_nodes itself."""
    # Windows reads "C:\ComfyUI portable\" as ending in a quotation mark.
    root = Path(os.path.abspath(os.path.expanduser(folder.removesuffix('"'))))
    if not root.is_dir():
        raise InvalidError(f"there is no folder {root}")
    for nodes in (root / "custom_nodes", root / "ComfyUI" / "custom_nodes", root):
        if nodes.name.lower() == "custom_nodes" and nodes.is_dir():
            return nodes / _NAME
    raise InvalidError(
        f"{root} is not ComfyUI's folder: it has no custom_nodes, nor ComfyUI{os.sep}custom_nodes"
    )


def _with_digest(body: str) -> str:
    return f"# Installed by attnd: {hashlib.sha256(body.encode()).hexdigest()}\n{body}"


def _installed(node: Path) -> str | None:
    if not os.path.lexists(node):
        return None
    text = node.read_text("utf-8", "replace") if node.is_file() else ""
    if text != _with_digest(text.partition("\n")[2]):
        raise InvalidError(f"{node} was edited or is not attnd's, so it is left as it is; move it away first")
    return text


def _install(node: Path) -> str:
    source = (_PACKAGE / "_comfyui_node.py").read_text("utf-8")
    location = f"INSTALLED_BY = {str(_PACKAGE / '__init__.py')!a}"
    text, earlier = _with_digest(source.replace('INSTALLED_BY = ""', location)), _installed(node)
    if text == earlier:
        return f"{node} is up to date."
    partial = node.with_suffix(f".{os.getpid()}.partial")
    try:
        partial.write_text(text, "utf-8")
        partial.replace(node)
    finally:
        partial.unlink(missing_ok=True)
    return (
        f"{'Updated' if earlier else 'Installed'} {node}\n"
        'Restart ComfyUI, add the node "attnd", and pass the model and the VAE through it.'
    )


def _remove(node: Path) -> str:
    if _installed(node) is None:
        return f"There is no attnd node in {node.parent}"
    node.unlink()
    return f"Removed {node}"


def main(folder: str, removes: bool) -> int:
    try:
        message = (_remove if removes else _install)(_node_in(folder))
    except (InvalidError, OSError) as error:
        print(f"attnd: {error}", file=sys.stderr)
        return 1
    # A pipe's encoding may lack letters of the path.
    encoding = sys.stdout.encoding
    print(message.encode(encoding, "backslashreplace").decode(encoding))
    return 0
