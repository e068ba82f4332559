"""The one path that every inference request takes."""
