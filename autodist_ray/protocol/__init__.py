"""The calls and the values that pass between the driver and the engines. It does not import TensorFlow."""
