import warnings

import pytest

from gpt2nb.errors import Notice


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def told():
    """Calls a reader, and gives its result with the text of its one notice."""

    def told(reader, *arguments, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Notice)
            result = reader(*arguments, **options)
        notices = [str(each.message) for each in caught if each.category is Notice]
        assert len(notices) <= 1
        return result, "".join(notices)

    return told
