"""Lists memstow's public names and flags. Run it to write docs/api.md and to add to the record.

The record holds what the written manual shows, or showed in a release. A line that stops being true
is a break, and a test says so. The generated reference does not count, since it shows everything.
"""

import argparse
import dataclasses
import functools
import importlib
import inspect
import re
from pathlib import Path

import memstow
from memstow.cli import _parser

ROOT = Path(__file__).parents[2]
RECORD, REFERENCE = ROOT / "tests" / "samples" / "public-api.txt", ROOT / "docs" / "api.md"
_PROPERTIES = property, functools.cached_property
# A page may show the members of a result without naming its class. It names one of these instead.
_SOURCES = {
    "Allocator": {"allocator"},
    "BucketPlan": {"plan_buckets"},
    "Choice": {"conv_choices", "find_or_register"},
    "Explanation": {"explain"},
    "Graph": {"ops"},
    "GraphReport": {"graphs"},
    "JobReport": {"jobs"},
    "Leak": {"leaks"},
    "Op": {"ops"},
    "Packing": {"pack"},
    "Plan": {"plan"},
    "Replay": {"replay"},
    "ReplayOutcome": {"replay"},
    "SliceReport": {"sliced"},
    "Stats": {"stats"},
    "StepStats": {"static"},
    "Tensor": {"record_stream"},
    "Trial": {"trials"},
}


def public_objects():
    names = sorted((name for name in memstow.__all__ if name[0] != "_"), key=str.lower)
    found = {name: getattr(memstow, name) for name in names}
    found["executorch.planning_pass"] = memstow.executorch.planning_pass
    return found | {
        f"{name}.install": importlib.import_module(f"memstow.{name}").install
        for name in ("numpy", "cupy")
    }


def own_classes(kind):
    return [
        base
        for base in kind.__mro__
        if base.__module__.startswith("memstow.") and "_core" not in base.__module__
    ]


def members_of(kind):
    """Each public method, property and field, with its documentation."""
    members = {}
    for base in own_classes(kind)[::-1]:
        source = inspect.getsource(base)
        for name in inspect.get_annotations(base):
            found = re.search(
                rf'^    {name}: .*\n    """(.*?)"""', source.replace("\n        ", " "), re.M
            )
            members[name] = None, found[1] if found else ""
        for name, value in vars(base).items():
            if inspect.isfunction(value) or isinstance(value, _PROPERTIES):
                members[name] = (
                    value if inspect.isfunction(value) else None,
                    inspect.getdoc(value) or "",
                )
    return {name: member for name, member in members.items() if name[0] != "_"}


def parameters_of(function):
    is_made_by_users = not inspect.isclass(function) or function.__name__ in (
        "Algorithm",
        "Buffer",
        "Graph",
        "Op",
        "Registry",
        "Trace",
    )
    parameters = inspect.signature(function).parameters.values() if is_made_by_users else ()
    return [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]


def parser_facts():
    [commands] = (
        each for each in _parser()._actions if isinstance(each, argparse._SubParsersAction)
    )
    for name, parser in commands.choices.items():
        yield from (
            f"memstow {name} {flag}" for each in parser._actions for flag in each.option_strings
        )


def facts():
    """A line for each name, argument, base class and flag that exists."""
    lines = set(parser_facts())

    def add(name, function):
        lines.add(name)
        for place, each in enumerate(parameters_of(function) if function else ()):
            is_placed = each.kind is each.POSITIONAL_OR_KEYWORD
            lines.add(f"{name}({f'{place}: ' * is_placed}{each})")

    for name, value in public_objects().items():
        add(name, value)
        if inspect.isclass(value):
            lines.update(
                f"{name} is {base.__name__}"
                for base in value.__mro__[1:-1]
                if issubclass(base, BaseException)
            )
            for member, (function, _) in members_of(value).items():
                add(f"{name}.{member}", function)
    return lines


def words_of_pages(root):
    """For each written page of the manual, the words and flags that it sets as code."""
    pages = [root / "README.md", *(root / "docs").glob("*.md")]
    texts = (page.read_text() for page in pages if page.name != REFERENCE.name)
    codes = (" ".join(re.findall(r"```.*?```|`[^`]+`", text, re.S)) for text in texts)
    return [
        set(re.findall(r"\w+", code) + re.findall(r"(?<![\w-])-[\w-]+", code)) for code in codes
    ]


def is_shown(fact, words):
    """Whether a page that has these words names the thing, and all that it belongs to."""
    if fact.startswith("memstow "):
        return words.issuperset(fact.split()[1:])
    # A call shows its positional and starred arguments without naming them.
    first, *rest = re.findall(r"\w+", re.sub(r"\([\d*].*|=.*| is .*", "", fact))
    owners = {first, *_SOURCES.get(first, ())} if rest else {first}
    return bool(owners & words) and words.issuperset(rest)


def shown_facts(root=ROOT):
    """The facts that a program may rely on."""
    pages = words_of_pages(root)
    return {fact for fact in facts() if any(is_shown(fact, words) for words in pages)}


def call_of(name, function):
    parameters = parameters_of(function) if function else []
    is_called = parameters or inspect.isroutine(function)
    return f"`{name}{inspect.Signature(parameters) if is_called else ''}`"


def as_markdown(text):
    text, _, arguments = text.partition("\nArgs:\n")
    arguments = re.sub(r"^    (\w+): ", r"- `\1`: ", arguments, flags=re.M).replace(
        "\n        ", "\n  "
    )
    return f"{text}\n{arguments}".strip()


def reference():
    parts = [
        "# API reference",
        "Made from the docstrings by `make format`. Every name is in `memstow`.",
    ]
    for name, value in public_objects().items():
        is_generated = dataclasses.is_dataclass(value) and value.__doc__.startswith(f"{name}(")
        parts += [f"## {name}", call_of(name, value) if call_of(name, value) != f"`{name}`" else ""]
        parts.append("" if is_generated else as_markdown(inspect.getdoc(value) or ""))
        members = members_of(value) if inspect.isclass(value) else {}
        plain = [
            call_of(member, function) for member, (function, text) in members.items() if not text
        ]
        parts.append(plain and f"It has {', '.join(plain)}.")
        parts += [
            f"{call_of(member, function)}: {as_markdown(text)}"
            for member, (function, text) in members.items()
            if text
        ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    REFERENCE.write_text(reference())
    recorded = {*RECORD.read_text().splitlines(), *shown_facts()}
    RECORD.write_text("\n".join(sorted(recorded)) + "\n")
