"""Having a model answer questions, grading the answers, and writing the results."""
