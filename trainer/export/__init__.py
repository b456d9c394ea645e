"""The export: writing the trained model, and proving that it loads as trained."""
