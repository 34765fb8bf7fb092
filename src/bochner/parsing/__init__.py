"""Schema inference, and converting the cells of a source into blocks."""
