"""Values for hand-traced programs."""

import numpy as np


def random_values(graph, seed=0, tokens=9):
    """An array for each input and weight. A named length is `tokens`."""
    rng = np.random.default_rng(seed)
    shapes = {**graph.inputs, **graph.weights}
    sizes = {name: [tokens if isinstance(dim, str) else dim for dim in shape] for name, shape in shapes.items()}
    return {
        name: (rng.normal(size=shape) / np.sqrt(shape[-1] if len(shape) > 1 and name in graph.weights else 1)).astype(
            np.float32
        )
        for name, shape in sizes.items()
    }
