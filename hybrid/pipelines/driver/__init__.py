"""The process that called `run`: it reads the inputs, carries out the scheduler's decisions and keeps the records."""
