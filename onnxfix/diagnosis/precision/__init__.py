"""Examines reduced precision and TF32, simulated on the CPU."""
