"""The gradient of a convolution's input, as forward convolutions of dy."""
