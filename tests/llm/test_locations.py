"""Finding a language model's files, on disk and on a stand-in for the Hub."""

import pytest
from runtime.test_hub import NEW, OLD, hub  # noqa: F401
from systems import needs_links

import chervil
from chervil.errors import InputError, ModelError, UnsupportedError
from chervil.formats.llm.locations import locate

CHECKPOINT = ["config.json", "model.safetensors", "pytorch_model.bin", "tokenizer.json"]


def contents(names):
    return {name: (b"GGUF" if "gguf" in name else b"") + name.encode() for name in names}


@pytest.fixture
def stand_in(request):
    return request.getfixturevalue("hub")


@pytest.fixture(params=["disk", "hub"])
def place(request, tmp_path):
    """`place(names)` is the address of a folder with these files."""

    def make(names):
        if request.param == "hub":
            request.getfixturevalue("hub").files[OLD] = contents(names)
            return "hf:o/r"
        for name, data in contents(names).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(data)
        return str(tmp_path)

    return make


@pytest.mark.parametrize(
    ("names", "tail", "kind", "main"),
    [
        (CHECKPOINT, "", "checkpoint", "config.json"),
        (CHECKPOINT, "/model.safetensors", "checkpoint", "config.json"),
        (["a/config.json", "a/model.safetensors.index.json"], "/a/", "checkpoint", "a/config.json"),
        (["config.json", "genai_config.json", "model.onnx"], "", "genai", "genai_config.json"),
        (["config.json", "a/genai_config.json"], "/a", "genai", "a/genai_config.json"),
        (["genai_config.json"], "/genai_config.json", "genai", "genai_config.json"),
        (["a.gguf", "b.gguf"], "/b.gguf", "gguf", "b.gguf"),
        (["gguf-by-its-magic"], "/gguf-by-its-magic", "gguf", "gguf-by-its-magic"),
        (["config.json", "a.gguf"], "", "gguf", "a.gguf"),
        (["a.gguf", "b/c-00001-of-00002.gguf", "b/c-00002-of-00002.gguf"], "/b", "gguf", "b/c-00001-of-00002.gguf"),
    ],
)
def test_a_model_is_found(place, names, tail, kind, main):
    files = locate(address := place(names) + tail)
    assert (files.kind, files.main.read_bytes()) == (kind, contents(names)[main])
    assert files.label.replace("\\", "/").rstrip("/") == address.replace("\\", "/").rstrip("/")


@pytest.mark.parametrize(
    ("names", "tail", "error", "message"),
    [
        (["a.gguf", "b.gguf", "config.json"], "", ModelError, "several GGUF files, so add the name of one: a.gguf, b"),
        (["config.json", "pytorch_model.bin"], "", UnsupportedError, "only pickled weights"),
        (["config.json"], "", ModelError, "neither model.safetensors nor"),
        (["cpu/genai_config.json", "gpu/genai_config.json"], "", ModelError, "add the name of one: cpu, gpu"),
        (["README.md"], "", ModelError, "holds no language model"),
        (["model.onnx"], "/model.onnx", ModelError, "is not a language model"),
        (["a.GGUF"], "/a.GGUF", ModelError, "is not a GGUF file"),
        (["a.gguf"], "/b.gguf", ModelError, r"cannot (read|fetch) .*b\.gguf"),
    ],
)
def test_what_is_no_model_is_refused(place, names, tail, error, message):
    with pytest.raises(error, match=message):
        locate(place(names) + tail)


@pytest.mark.parametrize("source", ["hf:o", "hf:o/..", "hf:o/r/../x", "hf:o/r@/x", b"model.gguf", None])
def test_a_wrong_address_is_refused(source):
    with pytest.raises((ModelError, InputError), match="expected"):
        locate(source)


def test_a_name_cannot_leave_the_folder(place):
    files = locate(place(["a/config.json", "a/model.safetensors", "a/own", "other"]) + "/a")
    assert (files.find("own").read_bytes(), files.find("other")) == (b"a/own", None)
    with pytest.raises(ModelError, match="outside the model's folder"):
        files.find("../other")


@needs_links
def test_a_link_cannot_leave_the_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "a.gguf").write_bytes(b"GGUF")
    (tmp_path / "other").touch()
    (folder / "link").symlink_to(tmp_path / "other")
    with pytest.raises(ModelError, match="outside the model's folder"):
        locate(folder).find("link")


def test_only_the_needed_files_are_fetched_from_one_commit(stand_in):
    stand_in.files = {OLD: contents(CHECKPOINT), NEW: dict.fromkeys(CHECKPOINT, b"new")}
    stand_in.pushed = {"main": NEW}
    files = locate("hf:o/r")
    assert sorted(x.name for x in files.main.parent.iterdir()) == CHECKPOINT[:2]
    assert files.find("tokenizer.json").read_bytes() == b"tokenizer.json"
    assert locate("hf:o/r").main.read_bytes() == b"new"
    assert locate(f"hf:o/r@{OLD}").main == files.main


@pytest.mark.parametrize("names", [CHECKPOINT, ["genai_config.json"], ["a.gguf"], ["a.gguf", "config.json"]])
def test_a_model_that_was_fetched_is_found_offline(stand_in, names):
    stand_in.files[OLD] = contents(names)
    files = locate("hf:o/r")
    assert files.find("absent") is None
    stand_in.disconnect()
    assert locate("hf:o/r") == files
    assert files.find("absent") is None
    with pytest.raises(ModelError, match="cannot fetch hf:o/other"):
        locate("hf:o/other")


def test_a_mirror_whose_404_says_nothing_is_asked_for_its_listing(stand_in):
    stand_in.files[OLD] = contents(["a.gguf", "listed"])
    stand_in.failures = dict.fromkeys(["config.json", "genai_config.json", "absent", "listed"], 404)
    files = locate("hf:o/r")
    assert (files.main.name, files.find("absent")) == ("a.gguf", None)
    with pytest.raises(ModelError, match=r"cannot fetch .*/listed"):
        files.find("listed")


def test_compile_says_what_runs_a_gguf_file(tmp_path):
    (tmp_path / "a.gguf").write_bytes(b"GGUF\3\0\0\0")
    with pytest.raises(ModelError, match=r"chervil\.language_model"):
        chervil.compile(tmp_path / "a.gguf")
