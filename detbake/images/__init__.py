"""Finding, reading, resizing and drawing images, for export and deployment alike."""
