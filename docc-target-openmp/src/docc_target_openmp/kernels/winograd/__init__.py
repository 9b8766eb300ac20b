"""3 x 3 convolution with fewer multiplications. Start with `kernel`."""
