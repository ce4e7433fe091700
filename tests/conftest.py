import os
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # each such process has a core, and more threads would only fight for it
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import gpt2nb  # before torch, which TorchTPU without libtpu would abort

os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # torch_xla would otherwise look for a metadata server
# On tiny models, XLA would spend most of its time optimising machine code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
# Idle threads that spin make tiny models many times slower when another process wants the cores.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
pytest.register_assert_rewrite("tiny")


def pytest_addoption(parser):
    parser.addoption("--require", default="", help="markers, such as xla,browser, whose tests may not be skipped")
    parser.addoption("--all-families", action="store_true", help="run every family on a TPU runtime, and not three")
    parser.addoption("--ipywidgets7", help="a prefix into which pip has installed ipywidgets 7, as Colab has it")
    parser.addoption("--xla-python", help="an interpreter with torch-xla, which cannot be installed beside TorchTPU")


def pytest_itemcollected(item):
    if any(item.get_closest_marker(name) for name in ("xla", "torchtpu", "browser", "notebook")):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and not find_spec("torch_xla"):
        pytest.skip("needs torch-xla")
    if item.get_closest_marker("torchtpu") and not find_spec("torch_tpu"):
        pytest.skip("needs TorchTPU")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and any(map(item.get_closest_marker, item.config.getoption("require").split(","))):
        report.outcome, report.longrepr = "failed", f"Skipped, but required: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPT2NB_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def optimised_xla(monkeypatch):
    """For real weights, where TorchTPU's unoptimised machine code costs more time than it saves."""
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=1")


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the outside corpora in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def tokenizer():
    from gpt2nb.model.hub import fetch
    from gpt2nb.tokenizer import Tokenizer

    return Tokenizer.from_folder(fetch("distilgpt2", weights=False))


@pytest.fixture(scope="session")
def distilgpt2():
    return gpt2nb.load("distilgpt2")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub of the test's own and an empty cache, for this process and those that it starts."""
    from huggingface_hub import constants
    from mock_hub import MockHub

    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        cache, template = str(tmp_path / "hub"), server.address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": server.address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": cache}
        for name, value in {**settings, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}.items():
            monkeypatch.setattr(constants, name, value)
        variables = {"HF_ENDPOINT": server.address, "HF_HUB_CACHE": cache, "HF_HOME": str(tmp_path / "home")}
        for name, value in {**variables, "HF_TOKEN": "mock", "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()
