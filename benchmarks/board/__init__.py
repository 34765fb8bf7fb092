"""The parts of the scoreboard."""
