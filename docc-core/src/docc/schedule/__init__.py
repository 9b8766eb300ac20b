"""What the schedules of all targets have in common. Nothing here knows any hardware."""
