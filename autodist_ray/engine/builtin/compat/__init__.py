"""Every private name of TensorFlow and Keras that the engine uses, and every patch of them."""
