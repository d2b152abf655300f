"""One self-contained HTML page about a validation or an evaluation."""
