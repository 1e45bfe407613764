"""Reads each format with someone else's parser, and holds it to its schema."""

import json
from functools import cache
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import jsonschema

SCHEMAS = Path(__file__).parent / "schemas"


def _closed(schema):
    """The published schema lets later releases add properties. Today's output must have none that it leaves out."""
    if isinstance(schema, dict):
        closed = {"additionalProperties": False} if schema.get("type") == "object" else {}
        return closed | {key: _closed(value) for key, value in schema.items()}
    return list(map(_closed, schema)) if isinstance(schema, list) else schema


@cache
def ours():
    schema = json.loads(files("enginecheck.refusals.formats").joinpath("report.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(_closed(schema))


@cache
def _sarif():
    return jsonschema.Draft4Validator(json.loads((SCHEMAS / "sarif-2.1.0-rtm.5.json").read_text("utf-8-sig")))


@cache
def _junit():
    import xmlschema

    return xmlschema.XMLSchema(SCHEMAS / "junit-10.xsd")


def valid_json(text):
    document = json.loads(text)
    ours().validate(document)
    return document


def valid_sarif(text):
    document = json.loads(text)
    _sarif().validate(document)
    (run,) = document["runs"]
    assert all(run["tool"]["driver"]["rules"][each["ruleIndex"]]["id"] == each["ruleId"] for each in run["results"])
    return run


def valid_junit(text):
    root = ElementTree.fromstring(text)
    _junit().validate(root)
    return root
