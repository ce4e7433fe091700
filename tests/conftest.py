import os
from pathlib import Path

import pytest

os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # torch_xla would otherwise look for a metadata server


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPT2NB_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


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
