import pickle

import pytest
import yaml

import neurun_py
from neurun_py import Config, ConfigError
from neurun_py.config.operation_names import pinnable, spellings
from neurun_py.config.writing import as_yaml
from neurun_py.executable import limits
from support.commands import DIGITS, ROOT
from support.opencl import require_device

FULL = """\
version: 1  # café
backends: [acl_like, cpu]
placement: first
ops: {Conv2D: acl_like}
nodes:
  3: cpu
  "block1/*": acl_like
fallback: true
optimize: false
passes: {move_permute_up: true}
threads: 2
precision: bf16
"""
EXPECTED = Config(
    backends=("acl_like", "cpu"),
    placement="first",
    ops={"Conv2D": "acl_like"},
    nodes={3: "cpu", "block1/*": "acl_like"},
    fallback=True,
    optimize=False,
    passes={"move_permute_up": True},
    threads=2,
    precision="bf16",
)


@pytest.fixture
def read(tmp_path):
    def from_file(content):
        path = tmp_path / "my.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Config.of(path)

    return from_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_key_is_read_however_the_file_was_saved(read, encoding, line_end):
    assert read(FULL.replace("\n", line_end).encode(encoding)) == EXPECTED


def test_a_dict_and_a_pickle_give_the_same_config():
    assert Config.of(yaml.safe_load(FULL)) == pickle.loads(pickle.dumps(EXPECTED)) == EXPECTED
    assert EXPECTED.enabled("move_permute_up") and not EXPECTED.enabled("any_other")


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "ops:\nnodes: ~\n", "---\nversion: 1\n...\n"])
def test_an_empty_config_is_the_default(read, text):
    assert read(text) == Config()


def test_node_names_are_not_taken_for_booleans_times_or_octal(read):
    nodes = read("nodes: {no: cpu, 010: cpu, '7': cpu, 1:30: cpu, 1e3: cpu, null: cpu}").nodes
    assert list(nodes) == ["no", 10, "7", "1:30", "1e3", "null"]


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("conv2d", "Conv2D"),
        ("DEPTHWISE_CONV_2D", "DepthwiseConv2D"),
        ("AvgPool2D", "AveragePool2D"),
        ("concatenation", "Concat"),
        ("Logistic", "Sigmoid"),
        ("RESIZE_BILINEAR", "Resize"),
    ],
)
def test_operations_go_by_their_usual_names(spelling, name):
    assert Config(ops={spelling: "cpu"}).ops == {name: "cpu"}


def test_every_alias_stands_for_operations_that_exist():
    assert {name for names in spellings().values() for name in names} == set(pinnable())


def test_one_operation_wins_over_its_family():
    pins = Config(ops={"MaxPool2D": "cpu", "Pool2D": "acl_like"}).ops
    assert pins == {"MaxPool2D": "cpu", "AveragePool2D": "acl_like", "L2Pool2D": "acl_like"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("threads: 1\nbackend: cpu", "line 2: unknown key 'backend'; did you mean backends?"),
        ("threads: 1\nthreads: 1", "line 2: duplicate key 'threads', first given on line 1"),
        ("nodes:\n  3: cpu\n  03: cpu", "line 3: duplicate key 3"),
        ("ops:\n  Conv2D: cpu\n  conv2d: cpu", "line 3: ops: conv2d: it pins Conv2D a second time"),
        ("ops: {Sigmoid: cpu, Logistic: acl_like}", "pins Sigmoid a second time"),
        ("ops:\n  Conv2DD: cpu", "line 2: ops: Conv2DD: unknown operation type; did you mean Conv2D?"),
        ("ops: {Permute: cpu}", "unknown operation type"),
        ("ops: [Conv2D]", "ops: it takes a mapping"),
        ("ops: {Conv2D: }", "ops: Conv2D: it takes a name, not nothing"),
        ("new_key: 1\nversion: 2", "version: this release reads version 1, not '2'"),
        ("backends: []", "lists no backend"),
        ("backends: [cpu, cpu]", "lists a backend twice"),
        ("threads: 0", "threads: it takes a whole number from 1"),
        ("threads: 1.5", "threads: it takes a whole number"),
        ("threads: " + "9" * 5000, "threads: it takes a whole number"),
        ("fallback: maybe", "it takes true or false"),
        ("placement: best", "it takes first or auto"),
        ("precision: f16", "it takes f32 or bf16 or int8"),
        ("- cpu", "a config is a mapping"),
        ("threads: 1\n---\nthreads: 2", "2 YAML documents"),
        ("nodes:\n  */conv: cpu", "put a glob that begins with * in quotes"),
        ("nodes:\n\t3: cpu", "indent with spaces"),
        ("threads: !!python/name:len 1", "takes no tag"),
        ("backends: &a [*a]", "no known anchor"),
        ("backends: " + "[" * 20 + "]" * 20, "nested deeper"),
        ("backends: " + "[" * 100_000, "nest"),
        ("threads: \x00\x01", "not a YAML text file"),
        ('"\\e[2J": 1', "unknown key '\\x1b[2J'"),
    ],
    ids=lambda text: text[:30],
)
def test_a_wrong_file_gets_an_error_that_names_it_and_the_cause(read, text, message):
    with pytest.raises(ConfigError, match=r"my\.yaml: ") as raised:
        read(text)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "source", [{"threads": True}, {"nodes": {-1: "cpu"}}, {"nodes": {1.5: "cpu"}}, {1: 2}, {"origin": "x"}, 7, "absent"]
)
def test_a_wrong_dict_or_path_is_a_config_error(source):
    with pytest.raises(ConfigError):
        Config.of(source)


def test_a_huge_file_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "CONFIG_FILE_BYTES", 100)
    with pytest.raises(ConfigError, match="larger than the limit"):
        read("#" * 101)


def test_aliases_are_not_expanded(read):
    levels = [f"  k{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 40)]
    with pytest.raises(ConfigError, match="not a list"):
        read("\n".join(["nodes:", "  k0: &a0 [cpu]", *levels]))


def test_written_yaml_reads_back_the_same_here_and_in_pyyaml(read):
    names = ["<script>", '"; a: b', "a\nthreads: 9", "back\\slash", "no", "12", "\x1b\u2028é"]
    config = Config(backends=["cpu"], nodes={0: "cpu", **dict.fromkeys(names, "cpu")}, fallback=True)
    text = as_yaml(config, names, {"nodes": {0: names[2]}})
    assert read(text) == Config.of(yaml.safe_load(text)) == config


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_the_example_configs_place_the_sample_as_they_say(path):
    config = Config.of(path)
    if "tosa_ref" in config.backends:
        pytest.importorskip("tosa_tools")
    if "opencl" in config.backends:
        require_device()
    steps = [step for step in neurun_py.load(DIGITS, config).describe()["steps"] if step.get("node") is not None]
    for step in steps:
        pin = config.nodes.get(step["node"]) or config.ops.get(step["op"])
        assert step["backend"] in ([pin] if pin else config.backends)


def test_a_no_break_space_is_a_space_except_within_a_name(read):
    text = """# é\nnodes:\n~~"a~b":~cpu~# c\n~~'~a b':~cpu\n~~d~e~:~cpu\nbackends:~[cpu,~reference~]~\n"""
    config = read(text.replace("~", "\xa0"))
    assert (list(config.nodes), config.backends) == (["a\xa0b", "\xa0a b", "d\xa0e"], ("cpu", "reference"))
