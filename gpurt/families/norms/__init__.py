"""What group_norm and rms_norm share: their problem, their NumPy implementation, and their kernels' host side."""
