import pytest

from tuneyard.core.provenance import last_name, without_folders


@pytest.mark.parametrize(
    ("name", "public"),
    [
        ("bot: model=/home/ada/My Models/llama, training.seed=1", "bot: model=llama, training.seed=1"),
        ("data.train=...ada/secret/rows.csv", "data.train=rows.csv"),
        ("model=/home/ada/llama/", "model=llama/"),
        ('data.train=["/a/b.csv", "s3://bucket/c/d.csv"]', 'data.train=["b.csv", "d.csv"]'),
        ("from ~/runs/one", "from one"),
        *((name, name) for name in ("model=team/tiny", "A / B / C, 3/4 and/or more", None)),
    ],
)
def test_a_name_is_published_without_the_folders_of_its_paths(name, public):
    assert without_folders(name) == public


def test_an_uploads_name_may_be_a_path():
    assert [last_name(name) for name in ("C:\\Users\\ada\\a.csv", "/home/ada/a.csv", "x/a.csv/")] == ["a.csv"] * 3
