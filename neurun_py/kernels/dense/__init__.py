"""Float products with a layer's weights: fully connected layers, and the core of `cpu`'s convolutions."""
