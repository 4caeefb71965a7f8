"""From an unmodified model to a graph. All knowledge of transformers lives here."""
