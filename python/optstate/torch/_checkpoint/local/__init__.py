"""The local tier: steps on each host's own disk, with a copy on another host."""
