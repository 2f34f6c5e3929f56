"""`hybrid plan`: a recorded run's service times, replayed through the real scheduler on a made-up machine."""
