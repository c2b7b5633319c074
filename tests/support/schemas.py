"""Tool schemas of the kinds that agents send, each with a request that calls for it."""


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def tool(name, parameters, description="A tool.", **more):
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters, **more},
    }


TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
POINT = record(x={"type": "number"}, y={"type": "number"})
TREE = record(["name"], name=TEXT, children={"type": "array", "items": {"$ref": "#"}, "maxItems": 2})

# name: (description, schema, request)
CASES = {
    "get_weather": (
        "Get the weather in a city.",
        record(["city"], city=TEXT, unit={"type": "string", "enum": ["celsius", "fahrenheit"]}),
        "What is the weather in Oslo?",
    ),
    "read_file": (
        "Read lines of a file.",
        record(["path"], path=TEXT, offset=WHOLE | {"minimum": 0, "maximum": 2**53 - 1}, limit=WHOLE | {"minimum": 1})
        | {"$schema": "https://json-schema.org/draft/2020-12/schema"},
        "Read the first 20 lines of main.py.",
    ),
    "edit": (
        "Replace text in a file.",
        record(["file", "old", "new"], file=TEXT, old=TEXT, new=TEXT, all=FLAG | {"default": False})
        | {"additionalProperties": False},
        'In a.py, replace print("hi") with print("bye").',
    ),
    "todo_write": (
        "Save the to-do list.",
        record(todos={"type": "array", "minItems": 1, "items": record(text=TEXT, done=FLAG)}),
        "Save a to-do list with one item: buy milk.",
    ),
    "set_volume": (
        "Set the volume.",
        record(level=WHOLE | {"exclusiveMinimum": 0, "maximum": 10}, mute={"type": ["boolean", "null"]}),
        "Set the volume to 50.",
    ),
    "find_order": (
        "Look up an order.",
        record(id=TEXT | {"pattern": "^[A-Z]{2}-[0-9]{4}$"}, note=TEXT | {"minLength": 2, "maxLength": 12}),
        "Find order ab 17, and note that it is extremely urgent.",
    ),
    "draw_line": (
        "Draw a line between two points.",
        record(start={"$ref": "#/$defs/Point"}, end={"$ref": "#/$defs/Point"}) | {"$defs": {"Point": POINT}},
        "Draw a line from (0, 0) to (3, 4.5).",
    ),
    "wait": (
        "Wait for some seconds, or forever.",
        record(time={"anyOf": [WHOLE | {"minimum": 5}, TEXT]}, why={"anyOf": [{"const": "test"}, {"type": "null"}]}),
        "Wait for 3 seconds.",
    ),
    "make_tree": ("Create a folder tree.", TREE, "Create a folder src with a folder lib in it."),
    "set_env": (
        "Set environment variables.",
        record(variables={"type": "object", "additionalProperties": TEXT}),
        "Set DEBUG to 1.",
    ),
    "get_time": ("Get the current time.", record(), "What time is it?"),
    "pay": (
        "Pay by card or by bank transfer.",
        {"anyOf": [record(kind={"const": "card"}, cents=WHOLE), record(kind={"const": "bank"}, iban=TEXT)]},
        "Pay 250 cents by card.",
    ),
    "move": (
        "Move the cursor.",
        {"allOf": [POINT, record(["x"], x={"minimum": 0}, fast=FLAG)]},
        "Move the cursor quickly to x = -2, y = 7.",
    ),
    "tag": (
        "Add a label with any value.",
        {
            "type": "object",
            "properties": {"value": {}},
            "required": ["label"],
            "additionalProperties": {"enum": [1, "a"]},
        },
        "Add the label a with the value 3.",
    ),
}
TOOLS = {name: tool(name, schema, description) for name, (description, schema, _) in CASES.items()}
