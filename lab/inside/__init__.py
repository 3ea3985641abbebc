"""Programs that run in the lab's containers and print history events."""
