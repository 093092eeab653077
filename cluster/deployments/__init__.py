"""The Ray Serve deployments: `Tandem`, which is one replica of the model, and `Router`, which fronts several."""
