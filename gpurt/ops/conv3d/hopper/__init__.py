"""conv3d and its weight gradient on Hopper's wgmma and TMA, through kernels_src/conv3d/hopper/."""
