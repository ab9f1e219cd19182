"""Other measurements, and writers of models: `python -m benches.tools.NAME --help`."""
