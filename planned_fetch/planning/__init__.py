"""What each step holds, as a pure function of the seed and the settings."""
