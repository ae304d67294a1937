"""Checks for optional dependencies."""

import json
import sys
from importlib.metadata import distribution
from importlib.util import find_spec

from fieldmark.errors import FieldmarkError

EXTRA_MODULES = {
    "train": ("torch",),
    "gpu": ("torch",),
    "ray": ("ray", "pyarrow"),
}


def require_extra(extra: str, purpose: str, alternative: str = "") -> None:
    """Raise `FieldmarkError` with the install command if a module of `extra` is missing."""
    if not all(map(find_spec, EXTRA_MODULES[extra])):
        raise FieldmarkError(
            f'{purpose} needs the "{extra}" extra. Run: {get_install_command(extra)}{alternative}'
        )


def get_install_command(extra: str) -> str:
    """Return a pip command for the running interpreter and the recorded origin (PEP 610)."""
    origin = json.loads(distribution("fieldmark").read_text("direct_url.json") or "{}")
    requirement = f"fieldmark[{extra}]"
    if vcs := origin.get("vcs_info"):
        requirement += f" @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    elif origin:
        requirement += f" @ {origin['url']}"
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f'{python} -m pip install "{requirement}"'
