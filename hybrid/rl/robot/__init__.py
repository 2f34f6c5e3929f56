"""From a robot's MJCF or URDF file to a model that is ready to learn on."""
