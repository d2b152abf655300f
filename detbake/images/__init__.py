"""Finding, reading, resizing and drawing pictures, for export and deployment alike."""
