"""From sources to a shuffled, split segment of a store."""
