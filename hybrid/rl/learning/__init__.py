"""The learners: rollouts in, policies out. The only part of `hybrid.rl` that imports torch."""
