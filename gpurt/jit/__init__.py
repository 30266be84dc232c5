"""From kernel source to a binary, through the disk cache. Nothing here needs a device."""
