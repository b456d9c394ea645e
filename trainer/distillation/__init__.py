"""The teacher: choosing it, reading its predictions, and having it write training data."""

HELD_OUT_TEACHER_DATA = "teacher_data.eval.jsonl"
