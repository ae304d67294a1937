"""Startup time: slow dependencies are imported only by the code that needs them."""

import subprocess
import sys

import scipy

import fieldmark

SLOW_PACKAGES = {"sklearn", "torch", "onnx", "cv2", "transformers", "huggingface_hub", "ray"}


def get_imported_modules(script, *arguments):
    """Run `script` in a new interpreter, and return the names in its `sys.modules` at the end."""
    command = [sys.executable, "-c", f"import sys\n{script}\nprint(*sys.modules)", *arguments]
    return set(subprocess.check_output(command, text=True).splitlines()[-1].split())


def test_help_imports_neither_numpy_nor_pydantic():
    modules = get_imported_modules(
        "from fieldmark.cli.main import main; assert main() == 0", "--help"
    )
    assert "typer" in modules
    assert modules & {"numpy", "pydantic"} == set()


def test_identifying_with_a_warm_cache_imports_no_slow_dependency(finch_photo):
    fieldmark.Guide.open(":birds").identify(finch_photo)  # caches the converted backbone
    script = """
import fieldmark
from fieldmark.cli.main import main
assert fieldmark.Guide.open(":birds").identify(sys.argv[1]).subjects
assert main(["identify", ":birds", sys.argv[1]]) == 0
"""
    modules = get_imported_modules(script, finch_photo)
    assert "onnxruntime" in modules
    assert modules & (SLOW_PACKAGES | {f"scipy.{name}" for name in scipy.submodules}) == set()
