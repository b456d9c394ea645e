"""What a job would make of a file's first rows, to show before it is submitted."""
