"""Snapshots of the public interfaces. After an intended change, run this file to renew them."""

import inspect
import json
from pathlib import Path

import typer
from pydantic import BaseModel

import fieldmark
from fieldmark.cli.main import app
from fieldmark.server.app import create_app
from fieldmark.server.auth import Tokens
from fieldmark.server.state import AppState

SNAPSHOT_DIRECTORY = Path(__file__).parent / "snapshots"


def describe_commands():
    """Return each command's arguments and options, with their defaults."""
    return {
        name: [
            [
                parameter.opts if parameter.param_type_name == "option" else "argument",
                parameter.required,
                str(parameter.default),
            ]
            for parameter in command.params
        ]
        for name, command in typer.main.get_command(app).commands.items()
    }


def describe_openapi():
    """Return the OpenAPI schema without its prose."""

    def drop_prose(node):
        return {
            key: value
            for key, value in node.items()
            if not (key in ("description", "summary", "version") and isinstance(value, str))
        }

    schema = create_app(AppState(None), Tokens("0" * 16)).openapi()
    return json.loads(json.dumps(schema), object_hook=drop_prose)


def describe_python():
    """Return the parameters of each exported function, and the fields of each exported record."""
    exports = {name: getattr(fieldmark, name) for name in sorted(fieldmark.__all__)}
    return {
        name: list(value.model_fields)
        if isinstance(value, type) and issubclass(value, BaseModel)
        else list(inspect.signature(value).parameters)
        for name, value in exports.items()
        if not name.endswith("Error") and name != "Guide"
    }


def read_snapshot(name):
    return json.loads((SNAPSHOT_DIRECTORY / f"{name}.json").read_text())


def test_commands_match_their_snapshot():
    assert describe_commands() == read_snapshot("commands")


def test_the_openapi_schema_matches_its_snapshot():
    assert describe_openapi() == read_snapshot("openapi")


def test_python_exports_match_their_snapshot():
    assert describe_python() == read_snapshot("python")


if __name__ == "__main__":
    SNAPSHOT_DIRECTORY.mkdir(exist_ok=True)
    for describe in (describe_commands, describe_openapi, describe_python):
        path = SNAPSHOT_DIRECTORY / f"{describe.__name__.removeprefix('describe_')}.json"
        path.write_text(json.dumps(describe(), indent=1, sort_keys=True) + "\n")
