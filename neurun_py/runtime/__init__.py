"""From a lowered graph to results: the schedule, the memory plan, the linear executor and its threads."""
