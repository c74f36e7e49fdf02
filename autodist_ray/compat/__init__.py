"""The private names and the patches of TensorFlow, Keras and Ray. `registry.yaml` lists them all."""
