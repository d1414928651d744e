"""From annotations to a schema, from text to an input, and from an input to arguments."""

import json
import socket
from types import SimpleNamespace

import pytest
import trio
from referencing.exceptions import Unresolvable

from tallynode._typed import TypedFunction
from tallynode.config.input_schema import schema_file
from tallynode.node.executors.validator import objection
from tallynode.wire.typed_input import InvalidInput, build_input, fields_of
from tests.node.typed import sample_model

EVERY_KIND = TypedFunction(sample_model.every_kind)
TEXTS = [
    ("points", '{"x": 1}'),
    ("points", '{"x": 2.5, "colour": "red"}'),
    ("pair", '[3.0, "x"]'),
    ("options", '{"day": "2026-01-02"}'),
    ("model", '{"inner": {"n": 4}}'),
    ("files", "@one/a.txt"),
    ("files", "two/a.txt"),
    ("either", "seven"),
    ("count", ""),
    ("guessed", "2"),
]
NAMES = ["a.txt", "2-a.txt"]
VALID = json.loads(build_input(EVERY_KIND.schema, TEXTS).prompt)


def test_text_becomes_the_arguments_that_the_annotations_name():
    built = build_input(EVERY_KIND.schema, TEXTS)
    assert built.files == (("one/a.txt", "a.txt"), ("two/a.txt", "2-a.txt"))
    assert objection(json.dumps(EVERY_KIND.schema), built.prompt, NAMES) == ""
    task = SimpleNamespace(attachments=[{"name": name, "path": f"/in/{name}"} for name in NAMES])

    async def first_output():
        return [part async for part in await EVERY_KIND.as_run()(built.prompt, task)]

    colour = "colour=<Colour.RED: 'red'>"
    assert trio.run(first_output) == [
        f"([Point(x=1.0, {colour}), Point(x=2.5, {colour})], (3, 'x'), "
        "{'day': datetime.date(2026, 1, 2)}, Model(inner=Inner(n=4)), ['a.txt', '2-a.txt'], "
        "'a', 'seven', 2.0)"
    ]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"points": [{"x": "far"}]}, "the field 'points[0].x' is wrong: 'far' is not of type"),
        ({"points": [{}]}, "the field 'points[0].x' is missing"),
        ({"mode": "c"}, "the field 'mode' is wrong: 'c' is not one of ['a', 'b']"),
        ({"count": 10}, "the field 'count' is wrong: 10 is greater than the maximum of 9"),
        ({"count": True}, "the field 'count' is wrong"),
        ({"options": {"day": "soon"}}, "the field 'options.day' is wrong"),
        ({"model": {"inner": {"n": -1}}}, "the field 'model.inner.n' is wrong"),
        ({"files": ["/etc/passwd"]}, "'files[0]' is wrong: it must be the name of an attached"),
        ({"cuont": 1}, "'cuont' was unexpected"),
        ({"count": "x" * 10_000}, "the field 'count' is wrong: 'xxx"),
    ],
)
def test_a_refusal_names_the_field(change, said):
    found = objection(json.dumps(EVERY_KIND.schema), json.dumps(VALID | change), NAMES)
    assert said in found and len(found) < 240


@pytest.mark.parametrize("prompt", ["hello there", "", "[]", '{"a": NaN}', "[" * 100_000], ids=len)
def test_what_is_not_an_object_is_told_the_fields(prompt):
    schema = json.dumps(TypedFunction(sample_model.repeat).schema)
    assert "a JSON object with the fields 'text', 'times'" in objection(schema, prompt, [])


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        ("string", "007", "007"),
        ("string", "", ""),
        ("integer", " 7.0 ", 7),
        ("number", "1e3", 1000.0),
        ("boolean", "TRUE", True),
        (["integer", "null"], "null", None),
        ("array", "one", ["one"]),
        (None, '{"a": 1}', {"a": 1}),
        (None, "NaN", "NaN"),
    ],
)
def test_text_is_converted_by_its_field(kind, text, value):
    built = build_input({"properties": {"f": {"type": kind} if kind else {}}}, [("f", text)])
    assert repr(json.loads(built.prompt)["f"]) == repr(value)


@pytest.mark.parametrize("texts", [["many"], ["1.5"], ["true"], ["1e999"], ["1", "2"]])
def test_text_that_is_not_a_whole_number_names_its_field(texts):
    with pytest.raises(InvalidInput, match="the field 'f'"):
        build_input({"properties": {"f": {"type": "integer"}}}, [("f", text) for text in texts])


def test_a_peer_s_schema_may_be_anything():
    loop = {"$ref": "#/properties/f", "anyOf": [{"$ref": "#/properties/f"}, 7], "type": [[]]}
    for schema in ({"properties": {"f": loop}}, {"properties": {"f": True}, "required": [{}]}):
        assert [field.name for field in fields_of(schema)] == ["f"]
        assert build_input(schema, [("f", "1")]).prompt == '{"f": 1}'


def test_an_annotation_that_json_cannot_give_names_its_parameter():
    def function(image: bytes): ...

    with pytest.raises(TypeError, match=r"'image' cannot be typed input.*pathlib\.Path"):
        TypedFunction(function)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("{", "does not hold a JSON object"),
        ('{"type": "text"}', r"not a valid JSON Schema: at \$.type"),
        ('{"pattern": "("}', "not a valid JSON Schema"),
        ('{"items": {"$ref": "#/$defs/gone"}}', "which is not in the file"),
    ],
)
def test_a_bad_schema_file_is_refused(tmp_path, text, said):
    (tmp_path / "input.json").write_text(text)
    with pytest.raises(ValueError, match=said):
        schema_file(tmp_path)("input.json")


def test_a_remote_reference_is_never_fetched(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        schema = json.dumps({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"})
        (tmp_path / "input.json").write_text(schema)
        with pytest.raises(ValueError, match="a schema is never fetched"):
            schema_file(tmp_path)("input.json")
        with pytest.raises(Unresolvable):
            objection(schema, "{}", [])
        with pytest.raises(BlockingIOError):
            server.accept()
