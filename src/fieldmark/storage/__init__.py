"""The guide directory: manifest, data files, transactions and judgments."""
