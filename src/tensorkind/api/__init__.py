"""The Python functions that check and repair models, with the reports that they return."""
