import pytest

from tuneyard.core.provenance import fit_to_publish, last_name


@pytest.mark.parametrize(
    ("name", "public"),
    [
        ("bot: model=/home/ada/My Models/llama, training.seed=1", "bot: model=llama, training.seed=1"),
        ("data.train=...ada/secret/rows.csv", "data.train=rows.csv"),
        ("model=/home/ada/llama/", "model=llama/"),
        ('data.train=["/a/b.csv", "s3://bucket/c/d.csv"]', 'data.train=["b.csv", "d.csv"]'),
        ("from ~/runs/one", "from one"),
        ("data.train=/srv/hr/dt=2026-01/secret/a.jsonl", "data.train=a.jsonl"),
        ("bot: training.seed=1, data.system=Never offer, say, x=40.", "bot: training.seed=1, data.system=..."),
        ("loss.rewards.0.pattern=secret", "loss.rewards.0.pattern=..."),
        ('data.train={"source": "a", "columns": {"prompt": "Secret"}}', "data.train=..."),
        ('data.train=...mns": {"prompt": "Secret"}}', "data.train=..."),
        *((name, name) for name in ("model=team/tiny", "A / B / C, 3/4 and/or more", None)),
    ],
)
def test_a_name_is_published_without_folders_or_prompts(name, public):
    assert fit_to_publish(name) == public


def test_an_uploads_name_may_be_a_path():
    assert [last_name(name) for name in ("C:\\Users\\ada\\a.csv", "/home/ada/a.csv", "x/a.csv/")] == ["a.csv"] * 3
