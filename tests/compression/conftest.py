from tests.trainer.conftest import data, held_out, held_out_rows, out, rows  # noqa: F401 - fixtures
