"""One count of steps in one unit, however many sources could give it, and the step time that follows."""
