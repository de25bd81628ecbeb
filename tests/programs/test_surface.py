"""What users build on stays as it is: surface.txt lists it, one fact a line.

A fact that is gone fails, and so does one that is not recorded. To rewrite the record, run

    FERRY_RECORD=1 pytest tests/programs/test_surface.py

Each line that this removes from surface.txt breaks somebody's program.
"""

import importlib
import inspect
import json
import os
import re
import subprocess
import urllib.request
from pathlib import Path

import numpy
import pytest
from brokers import SMALL_POOL
from safetensors.numpy import save_file

import tensorferry

RECORD = Path(__file__).with_name("surface.txt")
PROTOCOLS = ["__enter__", "__aenter__", "__iter__", "__aiter__", "__len__", "__getitem__"]
MADE_BY_USERS = ["ChannelDataset", "Server", "ServerOptimizer", "Trainer"]


def output_of(*command, **options):
    return subprocess.check_output([str(word) for word in command], text=True, **options)


def assert_kept(kind, facts, may_have_more=False):
    facts = {f"{kind} {fact}" for fact in facts}
    record = set(RECORD.read_text().splitlines())
    promised = {line for line in record if line.startswith(f"{kind} ")}
    if os.environ.get("FERRY_RECORD") == "1":
        RECORD.write_text("".join(f"{line}\n" for line in sorted(record - promised | facts)))
        promised = facts
    assert promised, f"{RECORD.name} has no {kind}"
    if gone := sorted(promised - facts):
        pytest.fail("\n".join(["gone or changed:", *gone]), pytrace=False)
    if not may_have_more and (new := sorted(facts - promised)):
        pytest.fail("\n".join(["new; record them with FERRY_RECORD=1:", *new]), pytrace=False)


@pytest.fixture(scope="module")
def compiler(root):
    headers = sorted((root / "client/include").glob("*.h"))
    return ["clang", *(f"-include{header}" for header in headers), "-x", "c"]


@pytest.fixture(scope="module")
def declarations(compiler):
    tree = json.loads(
        output_of(*compiler, "-fsyntax-only", "-Xclang", "-ast-dump=json", os.devnull)
    )
    return tree["inner"]


def public(declarations, kind):
    return [
        each
        for each in declarations
        if each["kind"] == kind and each.get("name", "").lower().startswith("ferry_")
    ]


def test_the_library_exports_its_headers_functions_with_their_types(build, declarations):
    listing = output_of("nm", "--dynamic", "--defined-only", build / "lib/libtensorferry.so")
    symbols = dict(re.findall(r" [^A] ([^@\s]+)(\S*)$", listing, re.M))
    types = {
        each["name"]: each["type"]["qualType"] for each in public(declarations, "FunctionDecl")
    }
    assert symbols.keys() == types.keys()
    found = [f"{name}{symbols[name]} {types[name]}" for name in symbols]
    headers = output_of("objdump", "--private-headers", build / "lib/libtensorferry.so")
    assert_kept("symbol", [*found, "in " + re.search(r"SONAME +(.*)", headers)[1]])


def test_structs_and_constants_keep_their_layouts_and_values(compiler, declarations, tmp_path):
    values = {}
    for struct in public(declarations, "RecordDecl"):
        name = f"struct {struct['name']}"
        fields = [each for each in struct.get("inner", []) if each["kind"] == "FieldDecl"]
        for field in fields:
            label = f"{struct['name']}.{field['name']} ({field['type']['qualType']}) at"
            values[label] = f"offsetof({name}, {field['name']})"
        if fields and fields[0]["name"] != "size":  # the others may grow
            values[f"{struct['name']} has size"] = f"sizeof({name})"
    members = [member for each in declarations for member in each.get("inner", [])]
    constants = [each["name"] for each in public(members, "EnumConstantDecl")]
    macros = output_of(*compiler, "-E", "-dM", os.devnull)
    constants += re.findall(r'^#define (FERRY_\w+) [^"\n]+$', macros, re.M)
    values |= {f"{name} =": name for name in [*constants, "FERRY_CUDA(0)"]}

    lines = [f'printf("{label} %lld\\n", (long long)({value}));' for label, value in values.items()]
    source = "#include <stdio.h>\nint main(void) {\n" + "\n".join(lines) + "\n}\n"
    output_of(*compiler, "-o", tmp_path / "layout", "-", input=source)
    assert_kept("c", output_of(tmp_path / "layout").splitlines())


def test_configuration_keys_and_their_choices_stay(root):
    table = (root / "broker/config/keys.c").read_text()
    found = []
    for section, key, rule in re.findall(r'\[KEY_([A-Z]+)_\w+\] = {"(\w+)"([^}]*)', table):
        name = f"{section.lower()}.{key}"
        choices = re.findall(r'"(.+?)"', "".join(re.findall(r"CHOICES\((.*?)\)", rule, re.S)))
        found += [name, *(f"{name} = {choice}" for choice in choices)]
    assert_kept("key", found)


def test_environment_variables_stay(root):
    sources = [*root.glob("client/python/tensorferry/**/*.py")]
    for folder in "broker", "client", "common", "tools/ferry":
        sources += root.glob(f"{folder}/**/*.c")
    text = "".join(source.read_text() for source in sources)
    reads = r'(?:getenv|setenv|setting|environ)[^"\n]*"(FERRYD?_[A-Z_]+)"'
    assert_kept("variable", re.findall(reads, text))


def test_commands_and_flags_stay(build):
    def flags(*command):
        text = output_of(build / "bin" / command[0], *command[1:], "--help")
        lines = re.findall(r"^ +(?:(-\w), )?(--[-\w]+)", text, re.M)
        return [f"{' '.join(command)} {flag}" for line in lines for flag in line if flag]

    commands = re.findall(r"^  ([a-z]+)  ", output_of(build / "bin/ferry", "--help"), re.M)
    found = flags("ferryd") + [flag for command in commands for flag in flags("ferry", command)]
    assert_kept("flag", found)


def python_facts(path, thing):
    """A function's parameters, or the same for each public member of a class."""
    yield f"{path} is async" if inspect.iscoroutinefunction(thing) else path
    if inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("tensorferry")]
        if issubclass(thing, Exception):
            yield from (f"{path} is a {base.__name__}" for base in thing.__bases__)
        protocols = PROTOCOLS + ["__init__"] * (thing.__name__ in MADE_BY_USERS)
        for name in {name for base in ours for name in inspect.get_annotations(base)}:
            if not name.startswith("_"):
                yield f"{path}.{name} attribute"
        for name in {name for base in ours for name in vars(base)}:
            member = getattr(thing, name, None)
            if callable(member) and (name in protocols or not name.startswith("_")):
                yield from python_facts(f"{path}.{name}", member)
            elif not name.startswith("_"):
                yield f"{path}.{name} attribute"
    elif inspect.isfunction(thing):
        for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
            where = "by keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"at {place}"
            text = re.sub("<.*>", "...", str(parameter.replace(annotation=parameter.empty)))
            if text != "self":
                yield f"{path}({text}) {where}"


def test_the_python_api_stays():
    found = []
    for module in "tensorferry", "tensorferry.torch", "tensorferry.params":
        names = vars(importlib.import_module(module))
        for name in names["__all__"]:
            found += python_facts(f"{module}.{name}", names[name])
    assert_kept("python", found)


def fields(path, value):
    """The path and JSON type of each value."""
    if isinstance(value, dict):
        return {each for key, item in value.items() for each in fields(f"{path}.{key}", item)}
    if isinstance(value, list):
        return {f"{path} list"} | {each for item in value for each in fields(f"{path}[]", item)}
    kinds = {str: "string", bool: "boolean", type(None): "null"}
    return {f"{path} {kinds.get(type(value), 'number')}"}


def test_json_fields_and_metric_names_stay(brokers, tmp_path):
    port = brokers.reserve_port()
    settings = [f"{SMALL_POOL}[metrics]\nlisten = 127.0.0.1:{port}", SMALL_POOL]
    broker, peer = brokers.cluster(2, settings)
    model = tmp_path / "model.safetensors"
    save_file({"weight": numpy.ones((256, 256), "float32")}, model, {"step": "1"})
    for channel in "queue/jobs", "topic/weights":
        assert broker.ferry("send", channel, model).returncode == 0
    assert broker.ferry("recv", "topic/weights", "--output", tmp_path / "here").returncode == 0
    assert peer.ferry("recv", "topic/weights@b0", "--output", tmp_path / "there").returncode == 0

    assert peer.ferry("send", "queue/far@b0", model).returncode == 0

    with tensorferry.connect(broker.socket) as client:
        receiver = client.receiver("queue/jobs", max_bytes=1 << 20)
        with receiver.recv(timeout=60):
            found = fields("stats", broker.stats()) | fields("stats", peer.stats())
    for command in "list", "doctor", "inspect topic/weights", "bench --seconds 0.1":
        name, *arguments = command.split()
        found |= fields(name, json.loads(broker.ferry(name, *arguments, "--json").stdout))
    # Which fallbacks there are, and whether a doctor has anything to fix, depend on the machine.
    found = {each.replace(".fix null", ".fix string") for each in found}
    assert_kept("json", found, may_have_more=True)

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
        metrics = response.read().decode()
    found = set(re.findall(r"^# TYPE (.*)", metrics, re.M))
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", metrics, re.M):
        found |= {f"{name} label {label}" for label in re.findall(r'(\w+)="', labels)}
    assert_kept("metric", found, may_have_more=True)
